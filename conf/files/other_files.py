"""The files that Slurm reads beside slurm.conf and that have no effect here, each with its class.

Nothing in them is an error of the conf files, since commands must go on working whatever they hold.
"""

import glob
import os
from collections.abc import Iterator
from typing import NamedTuple

from batchyard.conf.files.global_keys.ignored_keys import NO_SPANK
from batchyard.conf.files.problems import ConfError, Place, Report
from batchyard.conf.files.reader import Reader, plain_lines
from batchyard.conf.files.support import OFF, RETIRED, WORKS, Label, Support, each, harmless, loss
from batchyard.conf.files.values import is_off, split
from batchyard.conf.records import Settings

PLUGSTACK = "plugstack.conf"
SLURMDBD = "slurmdbd.conf"
_EMPTY = harmless("it sets nothing")
_NO_SLURMDBD = harmless("there is no slurmdbd")


class PluginFile(NamedTuple):
    """Slurm reads it only for a plugin. It is then the same loss as that plugin, and otherwise harmless."""

    key: str
    plugin: str = ""  # empty: any plugin of that key

    def __str__(self) -> str:
        return f"the {self.plugin} plugin of {self.key}" if self.plugin else self.key


PLUGIN_FILES = {
    "burst_buffer.conf": PluginFile("BurstBufferType"),
    "burst_buffer.lua": PluginFile("BurstBufferType", "lua"),
    "cli_filter.lua": PluginFile("CliFilterPlugins", "lua"),
    "job_container.conf": PluginFile("NamespaceType", "tmpfs"),
    "job_submit.lua": PluginFile("JobSubmitPlugins", "lua"),
    "jobcomp.lua": PluginFile("JobCompType", "lua"),
    "mpi.conf": PluginFile("MpiDefault", "pmix"),
    "namespace.yaml": PluginFile("NamespaceType", "linux"),
}

FILES = {
    "acct_gather.conf": harmless("energy, network and file system use and profiles are not recorded"),
    "ext_sensors.conf": RETIRED,
    "fake_gpus.conf": WORKS,
    "oci.conf": loss("no job runs in a container, and --container is refused"),
    "resources.yaml": loss("its resources are not counted, and --resources is refused"),
    "scrun.lua": harmless("there is no scrun"),
    **each("slurm.jwks slurm.key", harmless("daemons share batchyard.key instead")),
    "topology.yaml": loss("jobs are placed without its topologies; topology.conf can describe one tree"),
}

SLURMDBD_LOSSES = {
    "DefaultQOS": loss("the cluster's QOS is normal until sacctmgr changes it"),
    "DisableCoordDBD": loss("coordinators can change their accounts"),
    "PrivateData": loss("it hides nothing; add its values to PrivateData in slurm.conf"),
    **each(
        "PurgeJobAfter PurgeStepAfter PurgeSuspendAfter PurgeUsageAfter", loss("the history of jobs is never purged")
    ),
}
_HIDDEN_BY_SLURMDBD = {"accounts", "jobs", "reservations", "usage", "users"}


def classify_other_files(folder: str, settings: Settings, report: Report) -> None:
    """Call it once slurm.conf is classified."""
    for name in (*FILES, *PLUGIN_FILES, PLUGSTACK, SLURMDBD):
        path = os.path.join(folder, name)
        if not os.path.lexists(path):
            continue
        if name == PLUGSTACK:
            _classify_plugstack(path, report)
        elif name == SLURMDBD:
            _classify_slurmdbd(path, settings, report)
        elif name in PLUGIN_FILES:
            _classify_plugin_file(path, PLUGIN_FILES[name], report)
        elif FILES[name].label is Label.LOSS and _is_empty(path):
            report.classify(Place(path), name, _EMPTY)
        else:
            report.classify(Place(path), name, FILES[name])


def _is_empty(path: str) -> bool:
    try:
        return not plain_lines(path)
    except ValueError:
        return False


def _classify_plugin_file(path: str, user: PluginFile, report: Report) -> None:
    for found in report.findings():
        if found.key == user.key and user.plugin in found.value.lower() and found.support.label is Label.LOSS:
            report.classify(Place(path), found.key, found.support, found.value)
            return
    report.classify(Place(path), os.path.basename(path), harmless(f"Slurm reads it only for {user}"))


class _SpankLine(NamedTuple):
    place: Place
    plugin: str  # the name of its file
    support: Support


def _classify_plugstack(path: str, report: Report) -> None:
    lines = list(_spank_lines(path))
    for line in lines:
        report.classify(line.place, PLUGSTACK, line.support, line.plugin)
    if not lines:
        report.classify(Place(path), PLUGSTACK, harmless("it names no plugin"))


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
            lines = plain_lines(path)
        except ValueError as error:
            yield _SpankLine(Place(path), "", loss(f"it may name SPANK plugins, but cannot be read: {error}"))
            continue
        for place, text in lines:
            keyword, *words = text.split()
            if keyword.lower() == "include" and words:
                unread += glob.glob(os.path.join(glob.escape(os.path.dirname(path)), words[0]))
            else:
                yield _SpankLine(place, os.path.basename(words[0]) if words else keyword, NO_SPANK)


def _classify_slurmdbd(path: str, settings: Settings, report: Report) -> None:
    """Its other keys are about the database and the daemon, and one is a password, so they are not listed."""
    own = Report()
    try:
        lines = Reader(os.path.dirname(path), own).required(path)
    except ConfError:
        lines = []
    if own.of("error"):
        report.warn(Place(path), "it cannot be read in full, so a loss in it may go unreported")
    report.classify(Place(path), SLURMDBD, _NO_SLURMDBD)
    names = {name.lower(): name for name in SLURMDBD_LOSSES}
    for pair in (pair for line in lines for pair in line):
        if name := names.get(pair.key.lower()):
            report.classify(pair.place, SLURMDBD, _slurmdbd_support(name, pair.value or "", settings), name)


def _slurmdbd_support(key: str, text: str, settings: Settings) -> Support:
    if is_off(text):
        return OFF
    if key == "PrivateData" and _HIDDEN_BY_SLURMDBD.intersection(split(text.lower())) <= set(settings.private_data):
        return harmless("PrivateData in slurm.conf hides as much")
    return SLURMDBD_LOSSES[key]
