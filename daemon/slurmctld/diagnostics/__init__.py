"""What the controller says of itself to sdiag."""
