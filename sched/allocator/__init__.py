"""The one allocator: fits a request into the free resources that it is handed, or says why it does not fit.

It knows nothing of jobs, time or policy. Its callers hand it the cluster now, the cluster when idle (admission), the
cluster later (backfill), the cluster without some jobs (preemption), or one job's allocation (steps).

In reading order:
    node_resources  NodeClass, one kind of hardware; NodeResources, what is free on one node.
    fit             The entry point: chooses the nodes, and divides the request among them.
    node_fit        One request on one node: how much of it fits, and which CPUs and devices it takes.
    footprint       The CPUs, memory and GRES that a number of tasks come to on one kind of node.
    gres            Takes GRES from counters, whole devices or fractions of devices.
    affinity        Chooses GPUs and CPUs that are near each other.
    cpu_caps        A partition's MaxCPUsPerNode and MaxCPUsPerSocket.
    switches        topology/tree: chooses the switches, and calls `fit` beneath them.
    blocks          topology/block: chooses the blocks and segments, and calls `fit` within them.
    distribution    Deals out counts among nodes, and a step's task ranks.
    failure         Why a request does not fit, as a record and in words.
"""
