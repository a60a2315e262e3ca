"""The fork server: a process that has already imported the commands, and forks to run each. It changes only speed.

    server  accepts the launchers' connections, and passes each to a child
    child   becomes the caller, and runs the command

cli/launcher.py describes the exchange. A daemon keeps the server running (daemon/common/forkserver.py).
"""
