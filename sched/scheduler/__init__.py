"""Which waiting jobs start, where and when: in order first, and then by backfill."""
