"""The keys of slurm.conf for MPI, for the broadcast of files and for the task plugin."""

from batchyard.conf.files.key_table import Key, parameter_list
from batchyard.conf.files.support import WORKS, harmless, loss, same_support
from batchyard.conf.files.value_types import LIST, ValueType

_MPI_TYPE = ValueType(lambda text: text.lower().removeprefix("mpi/"))
_OTHER_MPI = loss("srun serves only PMI and PMIx, so a program that needs this one starts as separate ranks or fails")
_MPI_TYPES = same_support("none pmi2 pmix pmix_v4 pmix_v5 pmix_v6", WORKS)

_BCAST_PARAMETERS = {
    **same_support("Compression=lz4 Compression=none DestDir=TEXT send_libs", WORKS),
    "Compression": loss("with any other value than lz4 or none, files are not compressed"),
    "DestDir": loss("without a path, files go to the working directory"),
}
_TASK_PLUGIN_PARAMETERS = {
    "OOMKillStep": WORKS,
    **same_support("Cores None Sockets Threads", WORKS),
    "Autobind": loss("where automatic binding finds no match, each task may use all the CPUs of its step"),
    "SlurmdOffSpec": harmless("it only tunes CoreSpecCount and CpuSpecList"),
    "SlurmdSpecOverride": loss("the limits of slurmd's own cgroup are not taken from what the node offers"),
    "Verbose": harmless("it only prints the binding"),
}

TASK_KEYS = (
    Key("BcastExclude", LIST, "/lib,/usr/lib,/lib64,/usr/lib64", "bcast_exclude"),
    parameter_list("BcastParameters", _BCAST_PARAMETERS, "bcast_parameters", LIST),
    Key("MpiDefault", _MPI_TYPE, "", "mpi_default", support=_OTHER_MPI, values=_MPI_TYPES),
    parameter_list("TaskPluginParam", _TASK_PLUGIN_PARAMETERS, "task_plugin_parameters"),
)
