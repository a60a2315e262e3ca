"""sacctmgr."""
