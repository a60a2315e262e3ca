"""A command's connection to a store reader, which answers queries while the personal cluster is stopped.

The reader is daemon/slurmctld/store_reader.py. The first command that needs one starts it, and it exits by itself a
moment after its last connection. A connection is like one to the local RPC socket: one request, and then responses.
"""

import os
import socket
import subprocess
import sys

from batchyard.client.transport.channel import connect, listen, peer_credentials
from batchyard.client.transport.local_rpc import Unreachable, addresses_with_prefix
from batchyard.conf.location import socket_name

READER_MODULE = "batchyard.daemon.slurmctld.store_reader"


def connect_to_store_reader(conf: str) -> socket.socket:
    """Anyone can bind an abstract socket, so a command talks only to a reader of its own user."""
    prefix = f"{socket_name(conf)}/store-reader-"
    for address in addresses_with_prefix(prefix):
        try:
            sock = connect("\0" + address)
        except OSError:
            continue
        if peer_credentials(sock).uid == os.geteuid():
            return sock
        sock.close()
    return _start_reader(conf, f"\0{prefix}{os.urandom(8).hex()}")


def _start_reader(conf: str, address: str) -> socket.socket:
    """The reader inherits a socket that is listening already, so nobody has to wait until it is ready."""
    with listen(address) as listener:
        detached = subprocess.run(
            [sys.executable, "-P", "-m", READER_MODULE, os.path.realpath(conf)],
            stdin=listener.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
        )
        if detached.returncode:
            raise Unreachable(f"your personal cluster is not running, and {READER_MODULE} could not be started")
        return connect(address)
