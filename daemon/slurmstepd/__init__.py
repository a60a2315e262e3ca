"""The supervisor of one step on one node. Its imports set the job rate, so it imports little."""
