"""`scontrol write config`: one file that has slurm.conf and its includes, with the partitions as they are now."""

import os
import re
import time
from collections.abc import Iterator

from batchyard.cli.common.console import write_lines
from batchyard.cli.scontrol.session import ScontrolSession
from batchyard.client.errors import Failure
from batchyard.client.views.escaping import printable
from batchyard.conf.files.key_table import ConfLine
from batchyard.conf.files.partitions import PARTITION
from batchyard.conf.files.problems import ConfError, ConfReport
from batchyard.conf.files.reader import ConfReader
from batchyard.conf.records import PartitionConf

_UNSET = ("(null)", "N/A")


def write_config(session: ScontrolSession, path: str | None) -> None:
    """The time is added to the file's name, which by default is that of slurm.conf."""
    with session.reported_as("slurm_load_ctl_conf error"):
        context = session.context()
        partitions = list(context.partitions.values())
    conf_path = context.rpc.conf
    stamp = time.strftime("%Y-%m-%dT%H:%M:%S")
    lines = [f"# Written by `scontrol write config` at {stamp}.", *_other_lines(conf_path)]
    lines += map(_partition_line, partitions)

    target = f"{path or conf_path}.{stamp}"
    mode = os.stat(conf_path).st_mode & 0o666  # The conf may hold passwords.
    with open(target, "x", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.writelines(f"{line}\n" for line in lines)
    write_lines([printable(f"Slurm config saved to {target}")])


def _other_lines(conf_path: str) -> Iterator[str]:
    """All the conf's lines but those of its partitions."""
    report = ConfReport()
    try:
        lines = ConfReader(os.path.dirname(conf_path), report).read(conf_path)
    except ConfError as error:
        raise Failure(*str(error).splitlines()) from None
    if errors := report.errors():
        raise Failure(*map(str, errors))
    for line in lines:
        if line[0].key.lower() != "partitionname":
            yield _format_line(line)


def _format_line(line: ConfLine) -> str:
    return " ".join(_format_pair(pair.key, pair.value or "") if pair.key else pair.value or "" for pair in line)


def _partition_line(partition: PartitionConf) -> str:
    words = [_format_pair("PartitionName", partition.name)]
    for key, value in partition.shown:
        if value not in (*_UNSET, PARTITION[key].format()):
            words.append(_format_pair(key, value))
    return " ".join(words)


def _format_pair(key: str, value: str) -> str:
    escaped = re.sub(r"[\\#]", r"\\\g<0>", value)
    needs_quotes = not value or any(character.isspace() for character in value)
    return f'{key}="{escaped}"' if needs_quotes else f"{key}={escaped}"
