"""Every decision. Pure: no I/O, clock, randomness or threads."""
