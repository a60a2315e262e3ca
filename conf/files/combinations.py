"""Settings that are harmless alone, and a loss in combination with others."""

import os

from batchyard.conf.files.global_keys.parameters import MEMORY_MEASURES
from batchyard.conf.files.keys import Values
from batchyard.conf.files.problems import Place, Report
from batchyard.conf.files.support import loss
from batchyard.conf.files.values import is_off
from batchyard.conf.records import Config, PartitionConf
from batchyard.conf.values import hostlist


def classify_combinations(config: Config, values: Values, report: Report) -> None:
    settings = config.settings

    shared = [partition.name for partition in config.partitions if _runs_jobs_together(partition)]
    if "gang" in settings.preempt_mode and shared:
        together = loss(f"jobs that share a CPU in {hostlist.compress(shared)} run at once, and are not time-sliced")
        report.classify(values["PreemptMode"].place, "PreemptMode", together, "GANG")

    if "overmemorykill" in settings.gather_parameters:
        counts_more = loss("OverMemoryKill counts the PSS of each process, so it may end jobs that Slurm would spare")
        for name in MEMORY_MEASURES:
            if name.lower() in settings.gather_parameters:
                report.classify(values["JobAcctGatherParams"].place, "JobAcctGatherParams", counts_more, name)

    cgroup = config.cgroup
    needs_cgroups = cgroup.constrain_cores or cgroup.constrain_ram_space or cgroup.constrain_swap_space
    if cgroup.plugin == "disabled" and needs_cgroups:
        place = Place(os.path.join(os.path.dirname(config.path), "cgroup.conf"))
        report.classify(place, "CgroupPlugin", loss("neither cores nor memory are constrained"), "disabled")

    if settings.metrics_type and not is_off(values.value("TLSType", "")):
        report.classify(values["TLSType"].place, "TLSType", loss("the metrics are served in plain HTTP"))


def _runs_jobs_together(partition: PartitionConf) -> bool:
    """OverSubscribe=FORCE:1 only lets a job preempt another by suspending it."""
    _, _, jobs = partition.oversubscribe.partition(":")
    return jobs not in ("", "1")
