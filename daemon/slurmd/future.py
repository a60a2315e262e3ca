"""`slurmd -F`: asks the controller which FUTURE node this machine is to be."""

import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor

from batchyard.client.rpc_client import RpcClient
from batchyard.client.transport.loop import EventLoop
from batchyard.conf.files.load import load_node
from batchyard.conf.location import short_hostname
from batchyard.conf.records import Config
from batchyard.daemon.common.process import FatalError
from batchyard.daemon.slurmd import hardware
from batchyard.daemon.slurmd.controller_connection import ControllerConnection
from batchyard.sched.model.elastic import Claimed, ClaimFutureNode
from batchyard.sched.model.events import Heartbeat, NodeRegistered
from batchyard.sched.model.node import NodeFacts
from batchyard.sched.model.replies import Refused


def claim(config: Config, feature: str) -> str:
    """In a process of its own, which takes its door and its connection with it."""
    host = short_hostname()
    call = ClaimFutureNode(host, load_node(config, host, hardware.node_line(), "").hardware.layout, feature)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_ask, config, call).result()


def _ask(config: Config, call: ClaimFutureNode) -> str:
    """This host may have no door yet, so it opens one, as a login host does."""
    loop, name = EventLoop(), f"future node {call.hostname} ({os.urandom(4).hex()})"
    ControllerConnection(loop, config, name, lambda: NodeRegistered(name, NodeFacts()), lambda: Heartbeat(name), id)
    threading.Thread(target=loop.run, args=(lambda: False,), daemon=True).start()
    try:
        return RpcClient(config.path).call(call, Claimed).node
    except Refused as refused:
        raise FatalError(f"-F: {refused.detail or refused.message}") from None
