"""The controller's figures about itself."""

from batchyard.daemon.controller.service import Service


class Diagnostics(Service):
    pass
