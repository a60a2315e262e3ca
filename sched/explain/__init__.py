"""Why a job or step waits, and what would start it: the controller's part of `batchyard why`.

An explanation has no scheduling rules of its own. It asks the allocator, the policies and the scheduler, and changes
nothing. It shows the caller no more than PrivateData allows.

In reading order:
    explainer          The entry point. Finds the job, and starts over if that changes meanwhile.
    pending_job        Gathers a pending job's reasons, and merges their lines into one explanation.
    dead_ends          Follows dependencies back to the jobs that have failed, or can never start.
    context            What the lines of one reason draw on.
    reasons            The table from each PendingReason to its lines, which come from the next four modules.
    ineligible         Holds, dependencies, begin times, partitions, accounts and QOSs.
    limits             The limits of associations and QOSs, and the throttle of an array.
    unavailable_nodes  Nodes that are reserved, out of service, or yet to be launched.
    shortage           What is scarce, and which jobs hold it.
    node_summary       Counts a partition's nodes by what rules them out.
    jobs_ahead         The jobs that come first, and the estimate of the start.
    suggestions        The smallest change that would start a job now.
    relaxations        The ways to ask for less, and the search among them.
    option_syntax      A change as command-line options, and as the keys of `scontrol update`.
    running_job        A job that has its nodes, and its steps.
    pending_step       Why a step waits within its job, and what would start it.
"""
