"""Whether a job is taken, and what its request then means in each partition."""
