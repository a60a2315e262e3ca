"""Where a step's tasks run. The supervisor knows a runtime only as a TaskRuntime.

base    The TaskRuntime protocol: prepare, wrap, clean up.
host    Tasks run directly on the node, confined as cgroup.conf says.
"""
