"""From the global keys of slurm.conf to `Settings`."""

import os
from collections.abc import Collection, Iterable
from itertools import chain
from typing import Any

from batchyard.conf.files.global_keys.ignored_keys import NO_BACKUP
from batchyard.conf.files.global_keys.policy_keys import backfill_counts
from batchyard.conf.files.global_keys.setting_keys import SETTINGS, Controller
from batchyard.conf.files.keys import Pair, Setting, Values
from batchyard.conf.files.problems import Place, Report
from batchyard.conf.files.values import split
from batchyard.conf.records import Settings

# Daemons change folder, so these start from that of slurm.conf.
_PATHS = ("state_save_location", "spool_dir", "controller_pid_file", "node_pid_file")
_LOGS = ("controller_log_file", "node_log_file")
_TASK_SCRIPTS = ("task_prolog", "task_epilog")
_PROGRAMS = ("resume_program", "resume_fail_program", "suspend_program")  # unless they name a PowerAction
_SCRIPTS = ("prolog", "epilog", "controller_prolog", "controller_epilog")

_IN_CONFIG = ("accepted_losses", "gres_types")  # fields of Config, since no command needs them
_OLD_KEYS = ("BackupAddr", "BackupController", "ControlAddr")  # shown as SlurmctldHost
_SECRETS = ("AccountingStoragePass", "JobCompPass")  # any user may ask for the configuration


def complete(values: Values, path: str, report: Report) -> None:
    """Adds the settings whose defaults depend on others."""
    if "ClusterName" not in values:
        report.warn(Place(path), f"there is no ClusterName, so it is {Settings().cluster_name!r}")
    values["SlurmctldHost"] = Setting(_controllers(values, path, report), "")
    if "PrologEpilogTimeout" in values:
        values.setdefault("PrologTimeout", values["PrologEpilogTimeout"])
        values.setdefault("EpilogTimeout", values["PrologEpilogTimeout"])
    if values.value("SelectType") == "select/linear":
        values.setdefault("SelectTypeParameters", Setting((), ""))


def classify_backups(lines: Iterable[list[Pair]], report: Report) -> None:
    """Every SlurmctldHost after the first is a backup."""
    hosts = 0
    for pair in chain.from_iterable(lines):
        if pair.key in SETTINGS and SETTINGS[pair.key].name == "SlurmctldHost":
            hosts += len(split(pair.value or ""))
            if hosts > 1:
                report.classify(pair.place, "SlurmctldHost", NO_BACKUP)


def build_settings(values: Values, folder: str, actions: Collection[str] = ()) -> Settings:
    fields = SETTINGS.fields(values)
    for name in _IN_CONFIG:
        fields.pop(name, None)
    host, address = values.value("SlurmctldHost")[0]
    minutes = values.value("OverTimeLimit", 0)
    fields |= {
        "controller_host": host,
        "controller_address": address or host,
        "over_time_limit": minutes and minutes * 60,
        "prolog_timeout": values.value("PrologTimeout") or None,
        "epilog_timeout": values.value("EpilogTimeout") or None,
    }
    fields |= backfill_counts(values.value("SchedulerParameters", ()))
    return Settings(**fields | _anchored(fields, folder, actions))


def show_settings(values: Values) -> tuple[tuple[str, str], ...]:
    public = Values({name: setting for name, setting in values.items() if name not in _SECRETS})
    return tuple(pair for pair in SETTINGS.show(public) if pair[0] not in _OLD_KEYS)


def _controllers(values: Values, path: str, report: Report) -> tuple[Controller, ...]:
    if "SlurmctldHost" not in values:
        report.warn(Place(path), "there is no SlurmctldHost, so it is 'localhost'")
    first, *backups = values.value("SlurmctldHost", [Controller("localhost")])
    if values.value("BackupController"):
        backups.append(Controller(values.value("BackupController"), values.value("BackupAddr", "")))
    return Controller(first.host, first.address or values.value("ControlAddr", "")), *backups


def _anchored(fields: dict[str, Any], folder: str, actions: Collection[str]) -> dict[str, Any]:
    programs = (name for name in _PROGRAMS if fields.get(name) not in actions)
    single = (*_PATHS, *_LOGS, *_TASK_SCRIPTS, *programs)
    files = {name: os.path.join(folder, fields[name]) for name in single if fields.get(name)}
    return files | {name: tuple(os.path.join(folder, path) for path in fields.get(name, ())) for name in _SCRIPTS}
