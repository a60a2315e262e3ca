"""sdiag's figures under the names that Slurm's JSON gives them. sdiag makes its text from these too."""

from batchyard.client.views.data_parser.document import JsonObject, optional_number
from batchyard.sched.model.statistics import RpcTotals, Statistics

# These are always 0. There are no agents and no slurmdbd, and no scheduling pass has these limits.
_ALWAYS_ZERO = "agent_queue_size", "agent_count", "agent_thread_count", "dbd_agent_queue_size"
_NO_MAIN_EXITS = "default_queue_depth", "max_rpc_cnt", "max_sched_time", "licenses"
_NO_BACKFILL_EXITS = "bf_max_job_test", "bf_max_time", "bf_node_space_size", "state_changed"
_NO_QUEUES = dict.fromkeys(("queued", "dropped", "cycle_last", "cycle_max"), 0)


def _dump_rpc_times(rpcs: RpcTotals) -> JsonObject:
    return {"count": rpcs.count, "total_time": rpcs.time, "average_time": optional_number(rpcs.mean)}


def dump_statistics(stats: Statistics) -> JsonObject:
    period = stats.period
    main = period.main
    backfill = period.backfill
    return {
        "req_time": optional_number(stats.now),
        "req_time_start": optional_number(period.since),
        "server_thread_count": stats.threads,
        **dict.fromkeys(_ALWAYS_ZERO, 0),
        "gettimeofday_latency": stats.clock_time,
        "schedule_cycle_max": main.time_max,
        "schedule_cycle_last": main.time,
        "schedule_cycle_sum": main.time_sum,
        "schedule_cycle_total": main.count,
        "schedule_cycle_mean": main.time_mean,
        "schedule_cycle_mean_depth": main.depth_mean,
        "schedule_cycle_per_minute": int(main.count * 60 / max(60, stats.now - period.since)),
        "schedule_cycle_depth": main.depth_sum,
        "schedule_exit": {"end_job_queue": main.complete, "max_job_start": main.cut_short}
        | dict.fromkeys(_NO_MAIN_EXITS, 0),
        "schedule_queue_length": main.queued,
        "jobs_submitted": period.submitted,
        "jobs_started": period.started,
        "jobs_completed": period.completed,
        "jobs_canceled": period.cancelled,
        "jobs_failed": period.failed,
        "jobs_pending": stats.pending,
        "jobs_running": stats.running,
        "job_states_ts": optional_number(stats.now),
        "bf_backfilled_jobs": stats.ever_backfilled,
        "bf_backfilled_het_jobs": stats.ever_backfilled_components,
        "bf_last_backfilled_jobs": period.backfilled,
        "bf_cycle_counter": backfill.count,
        "bf_cycle_mean": backfill.time_mean,
        "bf_depth_mean": backfill.depth_mean,
        "bf_depth_mean_try": backfill.tried_mean,
        "bf_cycle_sum": backfill.time_sum,
        "bf_cycle_last": backfill.time,
        "bf_cycle_max": backfill.time_max,
        "bf_exit": {"end_job_queue": backfill.complete, "bf_max_job_start": backfill.cut_short}
        | dict.fromkeys(_NO_BACKFILL_EXITS, 0),
        "bf_last_depth": backfill.depth,
        "bf_last_depth_try": backfill.tried,
        "bf_depth_sum": backfill.depth_sum,
        "bf_depth_try_sum": backfill.tried_sum,
        "bf_queue_len": backfill.queued,
        "bf_queue_len_mean": backfill.queued_mean,
        "bf_queue_len_sum": backfill.queued_sum,
        "bf_table_size": backfill.plans,
        "bf_table_size_sum": backfill.plans_sum,
        "bf_table_size_mean": backfill.plans_mean,
        "bf_when_last_cycle": optional_number(backfill.when),
        "bf_active": False,  # the controller answers only between passes
        "rpcs_by_message_type": [
            {"type_id": each.id, "message_type": each.name, **_dump_rpc_times(each), **_NO_QUEUES}
            for each in stats.by_kind
        ],
        "rpcs_by_user": [{"user_id": each.id, "user": each.name, **_dump_rpc_times(each)} for each in stats.by_user],
        "pending_rpcs": [],
        "pending_rpcs_by_hostlist": [],
    }
