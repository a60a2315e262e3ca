"""A batch script, and the options that it gives itself."""
