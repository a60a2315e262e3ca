"""Use, fair share and priority."""
