"""Slurm's small languages, each with its parser and its printer. Every parser raises ValueError with the cause.

integers      whole numbers, on which the others build
sizes         amounts of memory, counts with a suffix, and exact fractions
times         durations, points in time and recurrence
ranges        sets of numbers, such as an array's task ids
hostlist      host lists, such as node[01-04]
signals       signals by name or number
gres          generic resources and licences
binding       --cpu-bind, --gpu-bind and --tres-bind
constraint    feature expressions, with their grammar in constraint.lark
labels        nodes' labels, and the selectors that match them
dependency    --dependency
"""
