"""Pushes what has been committed to those who follow the cluster."""

from batchyard.daemon.controller.service import Service


class Feed(Service):
    pass
