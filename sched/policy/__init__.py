"""The site's policy, as verdicts: these modules answer questions about a job, and change no job.

What acts on the verdicts is in lifecycle/ and above, and what they are based on is in state/. In reading order:

  Submission
    admission            checks a submission and fills in its defaults, with the help of those below
    het_jobs             the same for a heterogeneous job, and how its components fit together
    partitions           who may use a partition, and its limits
    partition_defaults   what a partition adds to a request, for the queries to show
    associations         a job's association, QOS and WCKey
    time_options         --begin, --deadline, --time-min and --acctg-freq against each other
    licenses             whether there are enough licenses
    retry                whether a run that has failed is retried, and with how much more

  Where a job may be placed
    sched_classes        a request in a partition: the nodes that could take it, and by which rules
    selectors            --select, and its fallbacks
    topology             --switches
    batch_host           --batch: which of a job's nodes runs its script
    oversubscribe        which jobs may share a node or a CPU

  Limits
    tres                 what a job, a partition and the cluster come to in trackable resources
    effective_limits     which limits of associations and QOSs bind a job
    shared_gpus          how fractions of GPUs count against those
    limits               whether a job would break one

  Order
    fairshare            Fair Tree and the classic algorithm
    priority             the multifactor priority
    preemption           which jobs may preempt which

  Reservations
    reservation_access   which a job may use, and what the others leave to it
    reservation_changes  what scontrol's changes make of one
    reservation_nodes    which nodes one gets
    reservation_views    one as the commands are told of it, and as the history keeps it
"""
