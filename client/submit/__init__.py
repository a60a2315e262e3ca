"""The job options, and the commands that ask for an allocation: sbatch and salloc."""
