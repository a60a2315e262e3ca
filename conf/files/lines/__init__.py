"""The lines of slurm.conf that each describe nodes or a partition."""
