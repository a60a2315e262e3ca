"""The figures of sdiag, as gauges. Durations are microseconds."""

from operator import attrgetter

from batchyard.daemon.slurmctld.metrics.exposition import Gauge
from batchyard.sched.model.statistics import Statistics

# The name, the attribute, and the help.
_ROWS = (
    ("server_thread_cnt", "threads", "Threads of the controller"),
    ("sched_stats_timestamp", "now", "When these figures were taken"),
    ("sdiag_job_states_ts", "now", "When the pending and running jobs were counted"),
    ("last_proc_req_start", "period.since", "When the counts were last reset"),
    ("sdiag_latency", "clock_time", "Microseconds for reading the clock 1000 times"),
    ("sdiag_jobs_submitted", "period.submitted", "Jobs submitted since the reset"),
    ("sdiag_jobs_started", "period.started", "Jobs started since the reset"),
    ("sdiag_jobs_completed", "period.completed", "Jobs that ran to an end since the reset"),
    ("sdiag_jobs_canceled", "period.cancelled", "Jobs cancelled since the reset"),
    ("sdiag_jobs_failed", "period.failed", "Jobs that a node or a launch has failed since the reset"),
    ("sdiag_jobs_pending", "pending", "Jobs that are pending"),
    ("sdiag_jobs_running", "running", "Jobs that are running"),
    ("schedule_cycle_cnt", "period.main.count", "Passes in order since the reset"),
    ("schedule_cycle_last", "period.main.time", "Microseconds of the last pass in order"),
    ("schedule_cycle_max", "period.main.time_max", "Microseconds of the longest pass in order"),
    ("schedule_cycle_tot", "period.main.time_sum", "Microseconds of all passes in order"),
    ("schedule_cycle_depth", "period.main.depth_sum", "Jobs that all passes in order have looked at"),
    ("schedule_queue_len", "period.main.queued", "Jobs in the queue at the last pass in order"),
    ("sched_mean_cycle", "period.main.time_mean", "Mean microseconds of a pass in order"),
    ("sched_mean_depth_cycle", "period.main.depth_mean", "Mean jobs that a pass in order looks at"),
    ("sched_exit_end", "period.main.complete", "Passes in order that reached the end of the queue"),
    ("sched_exit_max_job_start", "period.main.cut_short", "Passes in order that reached their limit of starts"),
    ("backfilled_jobs", "ever_backfilled", "Jobs backfilled since the controller started"),
    ("backfilled_het_jobs", "ever_backfilled_components", "Those of them that are heterogeneous jobs' components"),
    ("last_backfilled_jobs", "period.backfilled", "Jobs backfilled since the reset"),
    ("bf_cycle_cnt", "period.backfill.count", "Backfill passes since the reset"),
    ("bf_cycle_last", "period.backfill.time", "Microseconds of the last backfill pass"),
    ("bf_cycle_max", "period.backfill.time_max", "Microseconds of the longest backfill pass"),
    ("bf_cycle_tot", "period.backfill.time_sum", "Microseconds of all backfill passes"),
    ("bf_mean_cycle", "period.backfill.time_mean", "Mean microseconds of a backfill pass"),
    ("bf_when_last_cycle", "period.backfill.when", "When the last backfill pass ran"),
    ("bf_last_depth", "period.backfill.depth", "Jobs that the last backfill pass looked at"),
    ("bf_depth_tot", "period.backfill.depth_sum", "Jobs that all backfill passes have looked at"),
    ("bf_depth_mean", "period.backfill.depth_mean", "Mean jobs that a backfill pass looks at"),
    ("bf_last_depth_try", "period.backfill.tried", "Jobs that the last backfill pass tried to fit"),
    ("bf_depth_try_tot", "period.backfill.tried_sum", "Jobs that all backfill passes have tried to fit"),
    ("bf_try_depth_mean", "period.backfill.tried_mean", "Mean jobs that a backfill pass tries to fit"),
    ("bf_queue_len", "period.backfill.queued", "Jobs in the queue at the last backfill pass"),
    ("bf_queue_len_tot", "period.backfill.queued_sum", "Jobs in the queue, added up over all backfill passes"),
    ("bf_queue_len_mean", "period.backfill.queued_mean", "Mean jobs in the queue at a backfill pass"),
    ("bf_table_size", "period.backfill.plans", "Plans after the last backfill pass"),
    ("bf_table_size_tot", "period.backfill.plans_sum", "Plans, added up over all backfill passes"),
    ("bf_mean_table_sz", "period.backfill.plans_mean", "Mean plans after a backfill pass"),
    ("bf_exit_end", "period.backfill.complete", "Backfill passes that reached the end of their list"),
    ("bf_exit_max_job_start", "period.backfill.cut_short", "Backfill passes that reached their limit of starts"),
)
# Slurm's gauges that are always 0 here, by the reason. Dashboards that were made for Slurm ask for them.
_ALWAYS_ZERO = {
    "there are no agents": "agent_cnt agent_queue_size agent_thread_cnt",
    "there is no slurmdbd": "slurmdbd_queue_size",
    "backfill never runs during a scrape": "bf_active",
    "no pass in order ends for this": "sched_exit_max_depth sched_exit_lic sched_exit_rpc_cnt sched_exit_timeout",
    "no backfill pass ends for this": "bf_exit_max_job_test bf_exit_state_changed bf_exit_table_limit bf_exit_timeout",
}

SCHEDULER_GAUGES: list[Gauge[Statistics]] = [
    *(Gauge(f"slurm_{name}", help, attrgetter(attribute)) for name, attribute, help in _ROWS),
    *(
        Gauge(f"slurm_{name}", f"Always 0, since {reason}", lambda _: 0)
        for reason, names in _ALWAYS_ZERO.items()
        for name in names.split()
    ),
]
