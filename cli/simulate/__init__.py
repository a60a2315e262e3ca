"""`batchyard simulate`: replays a workload through the real core, under a simulated clock.

In reading order:
  command  reads the inputs, and prints the report
  trace    the two formats of a workload
  replay   the simulated clock, users and nodes
  report   utilisation, waits and slowdowns
"""
