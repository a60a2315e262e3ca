"""Slurm's small languages."""
