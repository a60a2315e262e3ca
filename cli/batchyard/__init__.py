"""The batchyard command, and the clusters that it starts and stops."""
