"""Finds out what this machine has: its accelerators, and the limits of its container."""
