"""The keys of slurm.conf that stand on lines of their own."""
