"""The support level of each item of slurm.conf's lists, such as SchedulerParameters. Any other item is unknown."""

from batchyard.conf.files.support import WORKS, harmless, loss, same_support

NO_REBOOTS = "nodes are never rebooted"
NO_CLOCKS = "CPU clocks are left as they are"
_CONNECTIONS = harmless("connections are retried and kept alive without it")
_CONMGR = same_support(
    """conmgr_connect_timeout conmgr_max_connections conmgr_quiesce_timeout conmgr_read_timeout conmgr_threads
    conmgr_use_poll conmgr_wait_write_delay conmgr_write_timeout""",
    harmless("a daemon serves all its connections from one loop"),
)

COMMUNICATION = {
    **same_support("disable_http NoCtldInAddrAny", WORKS),
    **same_support("host_unreach_retry_count keepaliveinterval keepaliveprobes keepalivetime", _CONNECTIONS),
    **same_support("block_null_hash getnameinfo_cache_timeout", harmless("munge is not used")),
    "NoInAddrAny": harmless("nodes open no port, and srun listens on one address"),
    **same_support(
        "DisableIPv4 EnableIPv6",
        loss("the controller listens on IPv4 only, or under NoCtldInAddrAny on the address of SlurmctldHost"),
    ),
}

DEPENDENCY = {
    "kill_invalid_depend": WORKS,
    "disable_remote_singleton": harmless("there are no federations"),
    "max_depend_depth": harmless("dependencies are searched for a cycle to any depth"),
}

MEMORY_MEASURES = ("no_file_cache", "NoShared")  # they count less than OverMemoryKill does
JOB_ACCT_GATHER = {
    **same_support("DisableGPUAcct OverMemoryKill", WORKS),
    **dict.fromkeys(MEMORY_MEASURES, harmless("memory is reported as RSS; it is a loss only with OverMemoryKill")),
    "UsePss": harmless("OverMemoryKill always counts PSS, and memory is reported as RSS"),
}

LAUNCH = {
    "use_interactive_step": WORKS,
    **same_support("batch_step_set_cpu_freq interactive_step_set_cpu_freq", harmless(NO_CLOCKS)),
    **same_support(
        "slurmstepd_memlock slurmstepd_memlock_all", harmless("it only keeps slurmstepd from being paged out")
    ),
    "lustre_no_flush": harmless("no cache is flushed"),
    "mpir_use_nodeaddr": harmless("srun has no table for parallel debuggers"),
    "test_exec": WORKS,
    "ulimit_pam_adopt": harmless("no login is adopted into a job"),
    "cray_net_exclusive": loss("jobs share the network's resources"),
    "disable_send_gids": loss("a job has the groups of its submitter, and not those that the node knows"),
    "enable_nss_slurm": loss("jobs cannot look up a user or group that the node does not know"),
    "srun_exclusive_allocation": loss("srun --exclusive still implies --exact"),
}

NODE_FEATURES = {"node_features/helpers": WORKS}

PREEMPT = {
    **same_support("min_exempt_priority=# reclaim_licenses send_user_signal youngest_first", WORKS),
    **same_support("reorder_count strict_order", harmless("no job is preempted that could be spared")),
    "suspend_grace_time": loss("a suspended job gets SIGSTOP at once, with no SIGTSTP before it"),
}

PROLOG = {
    **same_support("Alloc DeferBatch NoHold", harmless("the Prolog always ends on all nodes before a job starts")),
    **same_support("Contain X11", WORKS),
    "ForceRequeueOnFail": loss("a job with --no-requeue fails when its Prolog does"),
    "RunInJob": loss("the Prolog and Epilog run outside the job's limits"),
    "Serial": loss("the prologs and epilogs of different jobs run at the same time"),
}

RECONFIG = {
    "KeepPowerSaveSettings": WORKS,
    **same_support("KeepPartInfo KeepPartState", loss("a reconfigure undoes what scontrol has changed in partitions")),
}

SCHEDULER = {
    **same_support(
        """batch_sched_delay=# bf_max_job_test=# bf_plan_depth=# max_switch_wait=# requeue_delay=#
        requeue_on_resume_failure""",
        WORKS,
    ),
    **same_support(
        """bf_continue bf_interval bf_max_job_start bf_max_time bf_yield_interval bf_yield_rpc_cnt bf_yield_sleep
        build_queue_timeout default_queue_depth defer defer_batch max_rpc_cnt max_sched_time partition_job_depth
        sched_interval sched_max_job_start sched_min_interval""",
        harmless("passes run when something changes, and give way to requests"),
    ),
    **same_support(
        """bf_allow_magnetic_slot bf_busy_nodes bf_job_part_count_reserve bf_licenses bf_max_job_array_resv
        bf_node_space_size bf_one_resv_per_job bf_resolution bf_running_job_reserve bf_topopt_enable
        bf_topopt_iterations bf_window bf_window_linear""",
        harmless("backfill plans the first bf_plan_depth jobs to the second, with their licences"),
    ),
    **same_support(
        "bf_max_job_assoc bf_max_job_part bf_max_job_user bf_max_job_user_part",
        harmless("backfill tries only one of the jobs that are alike"),
    ),
    **same_support("disable_hetjob_steps whole_hetjob", WORKS),
    "enable_hetjob_steps": harmless("that is the default"),
    **same_support(
        "bf_hetjob_immediate bf_hetjob_prio",
        harmless("a heterogeneous job starts as soon as it fits, and has the lowest priority among its components"),
    ),
    "whole_pack": loss("its name is now whole_hetjob"),
    **same_support(
        "pack_serial_at_end reduce_completing_frag", harmless("it only changes which nodes are tried first")
    ),
    **same_support("salloc_wait_nodes sbatch_wait_nodes", harmless("a job starts only when all its nodes are up")),
    **same_support("step_retry_count step_retry_time", harmless("a waiting step starts as soon as it fits")),
    "bb_array_stage_cnt": harmless("it only tunes BurstBufferType"),
    "correspond_after_task_cnt": harmless("aftercorr follows every task"),
    "delay_boot": harmless(NO_REBOOTS),
    "disable_job_shrink": WORKS,
    "enable_user_top": harmless("users may always reorder their own jobs"),
    "Ignore_NUMA": harmless("a NUMA node never counts as a socket"),
    "no_backup_scheduling": harmless("it only tunes a backup controller"),
    "spec_cores_first": harmless("it only tunes CoreSpecCount"),
    "allow_zero_lic": loss("a job that asks for more licences than there are is refused, and does not wait"),
    "assoc_limit_stop": loss("later jobs pass one that waits for a limit of its association"),
    "bf_interval=-1": loss("backfill still runs; SchedulerType=sched/builtin turns it off"),
    **same_support(
        "bf_min_age_reserve bf_min_prio_reserve", loss("young jobs and those of low priority hold resources too")
    ),
    "extra_constraints": loss("--extra does not choose nodes"),
    **same_support(
        "ignore_constraint_validation ignore_prefer_validation",
        loss("a job that names a feature that no node has is refused"),
    ),
    "max_array_tasks": loss("an array may have as many tasks as MaxArraySize allows"),
    "max_script_size": loss("the limit for a script stays at 4 MiB"),
    "max_submit_line_size": loss("a command line is not held to this size"),
    "nohold_on_prolog_fail": WORKS,
    "time_min_as_soft_limit": loss("a job that starts with --time-min has its time limit cut"),
}

SLURMCTLD = {
    **same_support(
        """idle_on_node_suspend max_powered_nodes=# node_reg_mem_percent=# owner_only power_save_interval=#
        power_save_min_interval=# user_resv_delete""",
        WORKS,
    ),
    **_CONMGR,
    **same_support("allow_user_triggers disable_triggers", harmless("there are no triggers")),
    **same_support(
        "cloud_dns cloud_reg_addrs validate_nodeaddr_threads",
        harmless("nodes call the controller, so their addresses are not looked up"),
    ),
    **same_support("enable_async_reply enable_stepmgr", harmless("it only spreads the controller's work")),
    **same_support(
        "rl_bucket_size rl_enable rl_log_freq rl_refill_period rl_refill_rate rl_table_size",
        harmless("each user's requests are always paced"),
    ),
    "enable_expedited_requeue": WORKS,
    "max_dbd_msg_action": harmless("history is written to the built-in store, and never queued"),
    "no_quick_restart": harmless("a second controller never replaces a running one"),
    "reboot_from_controller": harmless("it only tunes RebootProgram"),
    "enable_configless": loss("nodes cannot fetch the conf files and scripts, so each needs its own copy"),
    "reconfig_on_restart": loss("a restart of the controller does not make the nodes read their conf files again"),
}

SLURMD = {
    "config_overrides": WORKS,
    **_CONMGR,
    "allow_ecores": harmless("all cores are used"),
    "contain_spank": harmless("it only tunes NamespaceType"),
    "shutdown_on_reboot": harmless(NO_REBOOTS),
    **same_support(
        "l3cache_as_socket numa_node_as_socket", loss("CPUs are bound by the sockets that the kernel reports")
    ),
}
# A node's own Parameters.
NODE = SLURMD | {"config_overrides": loss("the node's hardware is still checked; put it in SlurmdParameters")}
