"""The commands that show a cluster and its jobs in plain terms. Each module has a click `command`."""
