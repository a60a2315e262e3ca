"""The daemons, which carry out every effect that the pure core decides on.

slurmctld/   the controller
slurmd/      the node daemon, and sackd
slurmstepd/  the supervisor of a step on a node
common/      what the daemons share
"""
