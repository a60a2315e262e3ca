"""The controller's side of its links with the other hosts."""
