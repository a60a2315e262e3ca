"""Bytes between processes: framing, the event loop, and the messages of each connection."""
