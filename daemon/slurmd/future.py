"""`slurmd -F`: asks the controller which FUTURE node this machine is to be."""

import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor

from batchyard.client.rpc_client import RpcClient
from batchyard.client.transport.loop import EventLoop
from batchyard.conf.files.load import load_dynamic_node
from batchyard.conf.location import short_hostname
from batchyard.conf.records import Config
from batchyard.daemon.common.process import FatalError
from batchyard.daemon.slurmd import hardware
from batchyard.daemon.slurmd.controller_connection import ControllerConnection
from batchyard.sched.model.elastic import ClaimFutureNode, FutureNodeClaimed
from batchyard.sched.model.node import NodeFacts
from batchyard.sched.model.node_reports import Heartbeat, NodeRegistered
from batchyard.sched.model.replies import Refused


def claim_node(config: Config, feature: str) -> str:
    """Returns the node's name. A child process asks, and takes its RPC server and its connection with it."""
    host = short_hostname()
    this_machine = load_dynamic_node(config, host, hardware.node_line(), "")
    rpc = ClaimFutureNode(host, this_machine.hardware.layout, feature)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_ask_controller, config, rpc).result()


def _ask_controller(config: Config, rpc: ClaimFutureNode) -> str:
    """This host may have no RPC server yet, so this starts one, as a login host does."""
    loop = EventLoop()
    name = f"future node {rpc.hostname} ({os.urandom(4).hex()})"
    ControllerConnection(
        loop,
        config,
        name,
        make_registration=lambda: NodeRegistered(name, NodeFacts()),
        make_heartbeat=lambda: Heartbeat(name),
        on_message=lambda _: None,
    )
    threading.Thread(target=lambda: loop.run(until=lambda: False), daemon=True).start()
    try:
        return RpcClient(config.path).call(rpc, FutureNodeClaimed).node
    except Refused as refused:
        raise FatalError(f"-F: {refused.detail or refused.message}") from None
