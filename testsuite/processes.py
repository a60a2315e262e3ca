import psutil


def has_ended(process):
    """A process whose parent has gone may stay a zombie, as in a container without an init."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
