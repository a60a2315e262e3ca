"""slurmctld: a thin shell round the core, and its store."""
