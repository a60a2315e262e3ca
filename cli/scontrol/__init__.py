"""Commands that change jobs, nodes and partitions: scancel and scontrol."""
