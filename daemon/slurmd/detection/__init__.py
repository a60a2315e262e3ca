"""Finds out what this machine has: its accelerators, and the limits of its container.

detected        A device as its driver describes it.
probe_client    Asks the probe for a scan, without waiting for it.
probe           The process that talks to the drivers, through the detectors:
nvidia          NVIDIA's GPUs.
sysfs           AMD's and Intel's GPUs, Neuron cores and TPUs.
fake_gpus       A file that takes the place of detection in tests.
history         The devices that a node has had, and their memory errors.
matching        Pairs those with the devices of the conf.
visibility      Leaves out what CUDA_VISIBLE_DEVICES or the like hides from slurmd itself.
system          The kernel's files, and the container's limits.
"""
