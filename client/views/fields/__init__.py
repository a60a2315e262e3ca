"""The tables of fields. To add an output field, add a row to one of them.

job           Jobs and steps in the queue: squeue, and `scontrol show job` and `step`.
node          Nodes, partitions and groups of nodes: sinfo, and `scontrol show node`.
accounting    The history of jobs, and what their steps used: sacct and sstat.
reservation   Reservations: `sinfo --reservation` and `scontrol show reservation`.
reference     A list of them all, for the docs.
"""
