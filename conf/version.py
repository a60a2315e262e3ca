"""The Slurm release whose interface we offer. Clients parse it."""

SLURM_VERSION = "26.05.3"
