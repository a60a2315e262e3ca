"""slurm.conf and the files beside it, from text to a `Config`.

Each kind of line has a table of its keys. A row gives a key's type, default and record field, or says why the key has
no effect here. Reading goes on after an error, so that one run reports every problem.

    load            the entry points, and the order in which the parts below are read
    reader          files on disk to lines of Key=Value pairs, by grammar.lark
    key_table       tables of keys, and reading pairs against one
    value_types     the types of value: how each is parsed, and how scontrol shows it
    problems        the report of errors, warnings and findings
    support         the support levels: a setting works, is harmless to ignore, or is a loss

    settings        the global keys of slurm.conf, which include those of the next four modules
    policy_keys     scheduling, priority, accounts and preemption
    power           power saving, PowerAction lines and helpers.conf
    ignored_keys    the keys that nothing reads
    parameters      the items of lists such as SchedulerParameters

    nodes           NodeName, NodeType and DownNodes lines
    gres            gres.conf, and a node's devices
    partitions      PartitionName and NodeSet lines, and `scontrol update partition`
    topology        topology.conf, and the checks of any topology
    topology_yaml   topology.yaml
    cgroup          cgroup.conf
    oci             oci.conf
    other_files     the files that Slurm reads and that have no effect here
    reference       every key and file with its support level, for the docs
"""
