"""srun: a step's request, streams, signals and exit status."""
