"""The tasks' standard input, output and error."""
