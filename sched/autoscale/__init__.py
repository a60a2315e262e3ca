"""Powers nodes up and down as the queue needs them. There are two mechanisms, and each node belongs to one.

    power_save   Slurm's power saving: jobs are given nodes that are off, and the site's programs switch them.

The nodes of a NodeType line belong to the autoscaler, which launches them before any job is given them:

    autoscaler   When to decide, and what to launch and terminate after each decision.
    decision     One decision: MinNodes, then the standing request, then the queue.
    demand       The pending jobs that could run but for nodes.
    packing      Bin packing of that demand onto the nodes that are up, and then onto new ones.
    scoring      Which node type suits some jobs best.
    launcher     The life of a launched node, by requests to its provider.
"""
