"""Text to typed values: the conf files, host lists, times, sizes and expressions."""
