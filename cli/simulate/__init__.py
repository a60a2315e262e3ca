"""`batchyard simulate`: replays a workload through the real core, under a simulated clock."""
