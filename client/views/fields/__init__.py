"""The table of fields of each record."""
