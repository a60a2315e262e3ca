"""The effects of nodes that come and go: power saving's programs, and the providers of node types."""
