"""What administrators decide: who may use what, and who comes first."""
