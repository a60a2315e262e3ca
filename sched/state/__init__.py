"""What the core knows between two events: data, its indexes, and the changes that keep those consistent.

Start at `cluster`, whose ClusterState holds all the rest. The largest parts are `node_table`, `pending_queue` and
`timeline`. `slicing` says how long work is interrupted, and `subsystem` how a lower layer calls a higher one.
"""
