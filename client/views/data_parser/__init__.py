"""Records as JSON, with the names and shapes that Slurm gives them."""
