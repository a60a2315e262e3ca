"""Commands that only read: squeue, sinfo, sacct and sstat, and the field tables that they share."""
