"""The files that Slurm reads beside slurm.conf and that have no effect here, each with its support level.

Nothing in them is an error of the conf files, since commands must go on working whatever they hold.
"""

import glob
import os
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from batchyard.conf.files.ignored_keys import NO_SPANK
from batchyard.conf.files.problems import ConfError, ConfReport, FilePosition
from batchyard.conf.files.reader import ConfReader, read_plain_lines
from batchyard.conf.files.support import OFF, RETIRED, WORKS, Support, harmless, loss, same_support
from batchyard.conf.files.value_types import is_off, split_list
from batchyard.conf.records import Settings

PLUGSTACK = "plugstack.conf"
SLURMDBD = "slurmdbd.conf"
_EMPTY = harmless("it sets nothing")
_NO_SLURMDBD = harmless("there is no slurmdbd")


class PluginOfFile(NamedTuple):
    """The plugin for which Slurm reads a file. With it the file is the same loss as the plugin, and else harmless."""

    key: str  # of slurm.conf
    name: str = ""  # empty for any plugin of that key

    def __str__(self) -> str:
        return f"the {self.name} plugin of {self.key}" if self.name else self.key


PLUGIN_FILES = {
    "burst_buffer.conf": PluginOfFile("BurstBufferType"),
    "burst_buffer.lua": PluginOfFile("BurstBufferType", "lua"),
    "cli_filter.lua": PluginOfFile("CliFilterPlugins", "lua"),
    "job_container.conf": PluginOfFile("NamespaceType", "tmpfs"),
    "job_submit.lua": PluginOfFile("JobSubmitPlugins", "lua"),
    "jobcomp.lua": PluginOfFile("JobCompType", "lua"),
    "namespace.yaml": PluginOfFile("NamespaceType", "linux"),
}

FILES = {
    "acct_gather.conf": harmless("energy, network and file system use and profiles are not recorded"),
    "ext_sensors.conf": RETIRED,
    "fake_gpus.conf": WORKS,
    "mpi.conf": harmless("it tunes Slurm's own PMIx plugin; set the variables of PMIxEnv in the job instead"),
    "resources.yaml": loss("its resources are not counted, and --resources is refused"),
    "scrun.lua": harmless("there is no scrun"),
    **same_support("slurm.jwks slurm.key", harmless("daemons share batchyard.key instead")),
    "topology.yaml": WORKS,
}

SLURMDBD_LOSSES = {
    "DefaultQOS": loss("the cluster's QOS is normal until sacctmgr changes it"),
    "DisableCoordDBD": loss("coordinators can change their accounts"),
    "PrivateData": loss("it hides nothing; add its values to PrivateData in slurm.conf"),
    **same_support(
        "PurgeJobAfter PurgeStepAfter PurgeSuspendAfter PurgeUsageAfter", loss("the history of jobs is never purged")
    ),
}
_HIDDEN_BY_SLURMDBD = {"accounts", "jobs", "reservations", "usage", "users"}


def classify_other_files(directory: str, settings: Settings, report: ConfReport) -> None:
    """Call this after slurm.conf has been classified."""
    for name in (*FILES, *PLUGIN_FILES, PLUGSTACK, SLURMDBD):
        path = os.path.join(directory, name)
        if not os.path.lexists(path):
            continue
        if name == PLUGSTACK:
            _classify_plugstack(path, report)
        elif name == SLURMDBD:
            _classify_slurmdbd(path, settings, report)
        elif name in PLUGIN_FILES:
            _classify_plugin_file(path, PLUGIN_FILES[name], report)
        elif FILES[name].is_loss and _is_empty(path):
            report.classify(FilePosition(path), name, _EMPTY)
        else:
            report.classify(FilePosition(path), name, FILES[name])


def _is_empty(path: str) -> bool:
    try:
        return not read_plain_lines(path)
    except ValueError:
        return False


def _classify_plugin_file(path: str, plugin: PluginOfFile, report: ConfReport) -> None:
    for finding in report.findings():
        if finding.key == plugin.key and plugin.name in finding.value.lower() and finding.support.is_loss:
            report.classify(FilePosition(path), finding.key, finding.support, finding.value)
            return
    report.classify(FilePosition(path), os.path.basename(path), harmless(f"Slurm reads it only for {plugin}"))


class _SpankLine(NamedTuple):
    position: FilePosition
    plugin: str  # the name of its file
    support: Support


def _classify_plugstack(path: str, report: ConfReport) -> None:
    lines = list(_spank_lines(path))
    for line in lines:
        report.classify(line.position, PLUGSTACK, line.support, line.plugin)
    if not lines:
        report.classify(FilePosition(path), PLUGSTACK, harmless("it names no plugin"))


def _spank_lines(path: str) -> Iterator[_SpankLine]:
    """A line is `required PLUGIN ARGUMENTS`, the same with `optional`, or `include GLOB`."""
    unread = [path]
    seen: set[str] = set()
    while unread:
        path = unread.pop()
        if os.path.realpath(path) in seen:
            continue
        seen.add(os.path.realpath(path))
        try:
            lines = read_plain_lines(path)
        except ValueError as error:
            yield _SpankLine(FilePosition(path), "", loss(f"it may name SPANK plugins, but cannot be read: {error}"))
            continue
        for position, text in lines:
            keyword, *words = text.split()
            if keyword.lower() == "include" and words:
                unread += glob.glob(os.path.join(glob.escape(os.path.dirname(path)), words[0]))
            else:
                yield _SpankLine(position, os.path.basename(words[0]) if words else keyword, NO_SPANK)


def _classify_slurmdbd(path: str, settings: Settings, report: ConfReport) -> None:
    """Its other keys are about the database and the daemon, and one is a password, so they are not listed."""
    own_report = ConfReport()  # its problems are not those of the conf
    try:
        lines = ConfReader(os.path.dirname(path), own_report).read(path)
    except ConfError:
        lines = []
    if own_report.errors():
        report.warn(FilePosition(path), "it cannot be read in full, so a loss in it may go unreported")
    report.classify(FilePosition(path), SLURMDBD, _NO_SLURMDBD)
    names = {name.lower(): name for name in SLURMDBD_LOSSES}
    for pair in chain.from_iterable(lines):
        if name := names.get(pair.key.lower()):
            report.classify(pair.position, SLURMDBD, _slurmdbd_support(name, pair.value or "", settings), name)


def _slurmdbd_support(key: str, text: str, settings: Settings) -> Support:
    if is_off(text):
        return OFF
    if key == "PrivateData":
        hidden = _HIDDEN_BY_SLURMDBD.intersection(split_list(text.lower()))
        if hidden.issubset(settings.private_data):
            return harmless("PrivateData in slurm.conf hides as much")
    return SLURMDBD_LOSSES[key]
