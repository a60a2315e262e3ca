"""oci.conf: the commands that run the OCI bundles of --container."""

import os
import re

from batchyard.conf.files.key_table import Key, KeyTable
from batchyard.conf.files.problems import ConfReport, FilePosition
from batchyard.conf.files.reader import ConfReader
from batchyard.conf.files.support import harmless
from batchyard.conf.files.value_types import LIST, TEXT, ValueType, boolean, choice
from batchyard.conf.records import OciConf

_FILE = "oci.conf"
_BOOLEAN = boolean("true", "false")
_ONLY_FOR_SCRUN = harmless("there is no scrun")
_ONLY_LOGS = harmless("it changes only logs")


def _regular_expression(text: str) -> str:
    if "[:" in text:
        raise ValueError("classes such as [:alpha:] are not supported; write a range such as A-Z")
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"it is not a regular expression: {error}") from None
    return text


_EXPRESSION = ValueType(_regular_expression)

OCI = KeyTable(
    _FILE,
    "",
    Key("ContainerPath", TEXT, "", "container_path"),
    Key("CreateEnvFile", choice("null", "newline", "disabled", "true", "false"), "disabled", "create_env_file"),
    Key("DebugFlags", support=_ONLY_LOGS),
    Key("DisableCleanup", _BOOLEAN, "false", support=harmless("the generated files are always removed")),
    Key("DisableHooks", LIST, "", "disabled_hooks"),
    Key("EnvExclude", _EXPRESSION, "", "env_exclude"),
    Key("FileDebug", support=_ONLY_LOGS),
    Key("IgnoreFileConfigJson", _BOOLEAN, "false", "ignore_config_json"),
    Key("MountSpoolDir", TEXT, "", "mount_spool_dir"),
    Key("RunTimeCreate", TEXT, "", "create"),
    Key("RunTimeDelete", TEXT, "", "delete"),
    Key("RunTimeEnvExclude", _EXPRESSION, "", "runtime_env_exclude"),
    Key("RunTimeKill", TEXT, "", "kill"),
    Key("RunTimeQuery", support=harmless("the container's processes are watched directly")),
    Key("RunTimeRun", TEXT, "", "run", note="it runs once for a step on each node, and the tasks enter its container"),
    Key("RunTimeStart", TEXT, "", "start"),
    Key("SrunArgs", support=_ONLY_FOR_SCRUN),
    Key("SrunPath", support=_ONLY_FOR_SCRUN),
    Key("StdIODebug", support=_ONLY_LOGS),
    Key("SyslogDebug", support=_ONLY_LOGS),
)


def read_oci_conf(reader: ConfReader, report: ConfReport) -> OciConf | None:
    """None if there is no such file, or if it sets nothing."""
    lines = reader.read_if_present(_FILE)
    if not lines:
        return None
    conf = OciConf(**OCI.record_fields(OCI.read_settings(lines, report)))
    runs_at_once = conf.run and not conf.create and not conf.start
    creates_and_starts = conf.create and conf.start and not conf.run
    if not runs_at_once and not creates_and_starts:
        position = FilePosition(os.path.join(reader.directory, _FILE))
        report.error(position, "it needs either RunTimeRun, or both RunTimeCreate and RunTimeStart")
    return conf
