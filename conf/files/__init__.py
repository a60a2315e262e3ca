"""slurm.conf, gres.conf, cgroup.conf and topology.conf, from text to records."""
