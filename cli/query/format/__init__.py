"""Fields, and the three layouts that they are printed in."""
