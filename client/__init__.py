"""The Python API. The names in `__all__` are public; the modules of this package are not."""

TYPE_CHECKING = False  # every command and supervisor imports this file, so it imports nothing until it is asked
if TYPE_CHECKING:
    from batchyard.client.api import Batch, Cluster, Error, Event, Job, State
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from batchyard.client import api

        return getattr(api, name)

    def __dir__():
        return __all__


__all__ = ["Batch", "Cluster", "Error", "Event", "Job", "State"]
