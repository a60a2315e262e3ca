"""Nodes that come and go: dynamic ones, power saving, and the types that are launched on demand."""
