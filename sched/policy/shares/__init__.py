"""Use, limits, fair share and priority."""
