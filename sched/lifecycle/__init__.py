"""A job's life: admission, waiting, running and ending."""
