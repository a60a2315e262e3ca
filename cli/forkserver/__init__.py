"""The accelerator: a process that has already imported the commands, and forks to run each."""
