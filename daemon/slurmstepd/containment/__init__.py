"""Keeps a step within its devices, CPUs and memory."""
