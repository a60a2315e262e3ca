"""The controller's socket, which admits only those who hold the cluster key."""

import os
from collections.abc import Callable

import zmq

from batchyard.client.wire import curve
from batchyard.client.wire.loop import Loop
from batchyard.conf.records import Config
from batchyard.daemon import link
from batchyard.daemon.process import Fatal


class Port:
    def __init__(self, loop: Loop, config: Config, on_data: Callable[[str, bytes], object]) -> None:
        if not link.read_keys(config):
            link.make_key(config)
        keys = link.read_keys(config)
        assert keys
        self._context = zmq.Context()
        raw = curve.server(self._context, loop, keys.server_secret, keys.client)
        address = link.endpoint(config, listening=True)
        raw.ipv6 = "[" in address
        try:
            raw.bind(address)
        except zmq.ZMQError as error:
            raise Fatal(f"cannot listen on {address}: {os.strerror(error.errno or 0)}") from None
        self._socket = curve.Socket(loop, raw, lambda frames: on_data(frames[0].decode(errors="replace"), frames[-1]))

    def send(self, host: str, data: bytes) -> bool:
        return self._socket.send(host.encode(), data)

    def close(self) -> None:
        self._socket.close(linger=1000)
        self._context.destroy(linger=0)
