"""Turns the controller's records into output fields and into Slurm's JSON, for an explicit viewer.

Nothing here reads the environment, asks who the current user is, or prints. The caller says all that in a ViewContext.
"""
