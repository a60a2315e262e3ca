"""Launches and terminates the nodes of autoscaled node types, and runs power saving's programs.

The core decides (sched/autoscale/), and this package carries its requests out.

    runner   runs each request in a thread, and reports its outcome to the core
    base     `NodeProvider`, which each of the following implements
    local    nodes that are processes on the controller's machine
    command  nodes that a program of the administrator's provides
    slurm    nodes that are jobs on an outer Slurm cluster
"""
