"""Everything that talks to a cluster: the Python API, and the libraries that it shares with the commands.

The names in `__all__` are public. The modules are not:

    api, api_records                the Python API: Cluster and its records
    api_submit, api_rerun           its submissions and its reruns
    rerun, rerun_dependents         runs finished jobs again, and revives their dependents
    pytest_plugin                   the fixtures that start a cluster for a test
    process_context                 what a submission takes from this process
    insight/                        what became of a job: `why`, its failures, its use and its logs
    submit/                         from job options and scripts to a JobSpec
    snapshot/                       the frozen copies of git work trees, for `sbatch --snapshot`
    views/                          from records to fields and to Slurm's JSON
    options, values, errors         the option scanner, the common parsers of values, and Failure
    watch                           following jobs and the cluster through the controller's feed
    rpc_client                      calls to the controller
    installation, locking, systemd  helpers that the commands and the daemons share
    transport/                      the event loop, channels, encodings and encryption
"""

TYPE_CHECKING = False  # every command and supervisor imports this file, so it imports nothing until it is asked
if TYPE_CHECKING:
    from batchyard.client.api import Batch, Cause, Cluster, Diagnosis, Error, Event, Job, State
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from batchyard.client import api

        return getattr(api, name)

    def __dir__():
        return __all__


__all__ = ["Batch", "Cause", "Cluster", "Diagnosis", "Error", "Event", "Job", "State"]
