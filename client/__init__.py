"""The typed connection to a cluster. Nothing here is public API yet."""
