"""Keeps a step within its devices, CPUs and memory.

confinement     The cgroups and limits of one step and its job.
devices         The three ways to put a device out of reach.
cgroups         The cgroup file system, in both its versions.
probe           Tries which ways work on this machine, when slurmd starts.
"""
