"""slurmctld, the controller: it runs the pure core of sched/, stores its state, and carries out its effects.

An RPC comes in through rpc/, and a node's report through nodes/. The engine gives each to the core as an event, commits
the writes that result, and only then sends the replies and the commands to nodes.

Each module imports only from the groups below its own.

    main            the program
    store_reader    answers queries from the store of a personal cluster that is stopped
    controller      makes the parts below, and routes messages and effects between them

    queries         the RPCs that list jobs, nodes and history
    rerun           the RPC that reads a payload back, for `batchyard rerun`
    event_feed      the RPCs that follow changes
    diagnostics     sdiag
    log_level       `scontrol setdebug`
    metrics/        the OpenMetrics endpoints
    providers/      launches and terminates cloud nodes
    mail            MailProg
    nodes/          the sessions with slurmd and sackd, registration, and `scontrol reconfigure`

    summaries       has a job's summary written and sent as its user, for mail and --notify
    store_guard     protects running jobs from a controller that has the wrong store
    rpc/            the commands' RPCs, from their arrival to their last response
    fault_barrier   goes back to the stored state after a fault
    gpu_locks       keeps the personal clusters of one machine off each other's GPUs
    engine          events into the core; commit; effects out
    pauses          measures and shortens the pauses of the loop

    rpc_statistics  Slurm's names for the RPCs, and their counts
    http            as much of HTTP as a scrape needs
    store/          the database
"""
