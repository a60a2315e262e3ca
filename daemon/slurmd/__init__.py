"""slurmd: registers a node, and keeps track of its supervisors."""
