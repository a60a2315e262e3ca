"""Every decision. Pure: no I/O, clock, randomness or threads.

Each layer imports only from those below it.

    core         events in, effects out
    handlers/    one function for each RPC, with its authorisation
    invariants   what the tests check after each event
    explain/     why a job waits, and what would start it
    autoscale/   which cloud nodes to launch or power up, and which to give back
    scheduler/   which pending jobs start, where and when
    lifecycle/   the phases of jobs, steps and nodes, and what moves them on
    policy/      verdicts: admission, limits, priority, reservations
    state/       ClusterState, and all that it holds
    allocator/   fits one request onto nodes
    model/       the records that are stored and sent
"""
