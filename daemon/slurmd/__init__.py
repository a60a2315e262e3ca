"""slurmd: registers a node with the controller, and gives each of its launches to a supervisor.

In the order of a launch:

    main                    The slurmd program. `sackd` is the same for a login host, which runs no jobs.
    controller_connection   The sessions with the controller, and the RPCs that this host passes on to it.
    agent                   Registers the node, and acts on the controller's messages.
    spool                   Starts each step's supervisor, and keeps its result until the controller has it.
    broadcast               Starts a `broadcast_receiver`, the program that writes the files of sbcast.

What the node is:

    definition              Which node of the conf this is. `future` asks the controller, for `slurmd -F`.
    node_setup              The NodeContext for the supervisors, with a way to enforce each line of cgroup.conf.
    try_constraints         A program that tries those ways, for `batchyard init`.
    systemd_scope           The systemd unit that holds the node's jobs.
    gpu_monitor             How busy the GPUs are, and which processes use them.
    inventory               The devices that the node has, checked at every heartbeat.
    hardware                This machine, in the terms of slurm.conf and gres.conf.
    detection/              Asks the drivers and the kernel.
"""
