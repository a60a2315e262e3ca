"""The harness of the integration tests, with the interface of Slurm's own `atf`.

A module says what cluster it needs, in a module-scoped fixture, and then calls `require_slurm_running()`. It gets
a private cluster, which needs no root and is stopped when the module ends. Each test runs in a directory of its own.
"""

from atf import cluster
from atf.cluster import (
    daemon_pid,
    get_config_parameter,
    kill_daemon,
    require_config_parameter,
    require_config_parameter_includes,
    require_nodes,
    require_slurm_running,
    require_tty,
    set_config_parameter,
    start_daemons,
)
from atf.commands import (
    make_bash_script,
    repeat_until,
    require_other_users,
    run_batchyard,
    run_command,
    run_command_error,
    run_command_exit,
    run_command_output,
    wait_for_file,
    wait_for_text,
)
from atf.jobs import (
    cancel_all_jobs,
    check_steps_delayed,
    get_job,
    get_job_parameter,
    get_node_parameter,
    queue_job,
    run_batch,
    start_job,
    submit_job_sbatch,
    wait_for_job_state,
    wait_for_step,
)

__all__ = [
    "cancel_all_jobs",
    "check_steps_delayed",
    "daemon_pid",
    "get_config_parameter",
    "get_job",
    "get_job_parameter",
    "get_node_parameter",
    "kill_daemon",
    "make_bash_script",
    "queue_job",
    "repeat_until",
    "require_config_parameter",
    "require_config_parameter_includes",
    "require_nodes",
    "require_other_users",
    "require_slurm_running",
    "require_tty",
    "run_batch",
    "run_batchyard",
    "run_command",
    "run_command_error",
    "run_command_exit",
    "run_command_output",
    "set_config_parameter",
    "start_daemons",
    "start_job",
    "submit_job_sbatch",
    "wait_for_file",
    "wait_for_job_state",
    "wait_for_step",
    "wait_for_text",
]


def __getattr__(name):
    """`module_tmp_path` and `cluster_path` are different for each module."""
    if name not in ("module_tmp_path", "cluster_path"):
        raise AttributeError(name)
    return cluster.current.root / ("tmp" if name == "module_tmp_path" else "cluster")
