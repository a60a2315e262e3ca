"""The real daemons, with their real store and spool, on simulated hosts.

The clocks, the network, the local RPC sockets and the supervisors are fakes.
"""

import contextlib
import itertools
import os
import socket
import time
from pathlib import Path
from types import SimpleNamespace as Stub
from unittest import mock

from msgspec import Raw
from simulation.faults.simulator import EPOCH, Crash, SimulatedLoop

from batchyard.client.transport.channel import Channel
from batchyard.client.transport.codec import decoder, encode
from batchyard.client.transport.local_rpc import RpcResponse
from batchyard.client.transport.loop import do_nothing
from batchyard.daemon.slurmctld import controller, engine
from batchyard.daemon.slurmctld.rpc import pending
from batchyard.daemon.slurmctld.store.protocol import StoreError
from batchyard.daemon.slurmctld.store.sqlite.store import SqliteStore
from batchyard.daemon.slurmd import agent, controller_connection
from batchyard.daemon.slurmd.spool import Spool
from batchyard.daemon.slurmstepd import process_tree
from batchyard.daemon.slurmstepd.context import RESULT_FILE, NodeContext, step_directory_name
from batchyard.sched.model.job import Exit
from batchyard.sched.model.node import CONTROLLER
from batchyard.sched.model.node_commands import AnyStepCommand, LaunchStep, SetStepState
from batchyard.sched.model.node_reports import StepEnded
from batchyard.sched.model.step import StepResult

NODE_CLOCK_SKEW = -5000  # seconds; the nodes' clocks are far from the controller's
TERMINATED = Exit(0, 15)

decode_command = decoder(AnyStepCommand)
decode_response = decoder(RpcResponse)


@contextlib.contextmanager
def install_fakes(cluster):
    """Patch the daemons' modules. Each fake finds its host through the loop that it is given."""
    simulator = cluster.simulator

    def controller_time():
        return EPOCH + simulator.now + cluster.clock_error

    def inventory(*_):
        return Stub(cpus=0, memory=0, devices=(), devices_to_report=(), configure=do_nothing)

    def context(config, name, _):
        return NodeContext("", config.settings, str(cluster.directory / name), name)

    def controller_socket(loop, _config, _name, on_data, on_change, _on_error):
        return loop.host.connect_to_network(on_data, on_change)

    def fork_server(*_):
        return Stub(configure=do_nothing)

    fakes = {
        (engine, "time"): Stub(
            monotonic=lambda: simulator.now, time=controller_time, perf_counter_ns=time.perf_counter_ns
        ),
        (controller, "NodeListener"): lambda loop, _config, on_data: loop.host.connect_to_network(on_data),
        (controller, "ForkServerManager"): fork_server,
        (controller, "Spool"): SpoolWithFakeSupervisors,
        (pending, "LocalRpcServer"): FakeRpcServer,
        (agent, "time"): Stub(time=lambda: EPOCH + simulator.now + NODE_CLOCK_SKEW),
        (agent, "psutil"): Stub(boot_time=lambda: 0, virtual_memory=lambda: Stub(available=0)),
        (agent, "host_id"): lambda: f"boot{cluster.starting_node.boot_count}/",
        (agent, "HardwareInventory"): inventory,
        (agent, "GpuMonitor"): lambda *_: Stub(utilization=(), processes=()),
        (agent, "make_context"): context,
        (agent, "read_conf"): lambda *_, **__: cluster.config,
        (agent, "ForkServerManager"): fork_server,
        (agent, "Spool"): SpoolWithFakeSupervisors,
        (controller_connection, "ControllerSocket"): controller_socket,
        (controller_connection, "LocalRpcServer"): FakeRpcServer,
        (process_tree, "processes_of_step"): lambda _: set(),
    }
    with contextlib.ExitStack() as stack:
        for (module, name), fake in fakes.items():
            stack.enter_context(mock.patch.object(module, name, fake))
        yield


class FakeRpcServer:
    def __init__(self, loop, _conf, _suffix, on_request, on_hangup):
        self.connections = {}  # the commands, by connection id
        self._connection_ids = itertools.count(1)
        self._loop = loop
        self._on_request = on_request
        self._on_hangup = on_hangup
        loop.host.rpc_server = self

    def connect(self, command):
        """Returns the function with which the command hangs up."""
        connection_id = next(self._connection_ids)

        def deliver_request():
            if connection_id in self.connections:
                self._on_request(connection_id, command.user, command.request)

        def deliver_hangup():
            if self.connections.pop(connection_id, None):
                self._on_hangup(connection_id)

        self.connections[connection_id] = command
        self._loop.post(deliver_request)
        return lambda: self._loop.post(deliver_hangup)

    def respond(self, connection_id, response, last):
        command = self.connections.get(connection_id)
        if command:
            if last:
                del self.connections[connection_id]
            command.receive(decode_response(response if isinstance(response, Raw) else encode(response)))
        self._loop.host.maybe_crash()

    def disconnect(self, connection_id):
        command = self.connections.pop(connection_id, None)
        if command:
            command.retry()


class SpoolWithFakeSupervisors(Spool):
    """Only slurmstepd, the process that forks supervisors, is a fake."""

    def __init__(self, loop, context, *callbacks):
        self.host = loop.host
        self.path = context.spool
        super().__init__(loop, context, *callbacks)
        self.host.spool = self
        self.host.run_supervisors()

    def start_slurmstepd(self):
        return self.host.to_slurmstepd

    def handle(self, command):
        super().handle(command)
        self.host.run_supervisors()
        self.host.maybe_crash()

    def close(self):
        os.close(self._spool_fd)


class FakeSupervisor:
    def __init__(self, host, listener):
        self.launch = None  # its LaunchStep, once that has come
        self._host = host
        self._listener = listener
        self._channel = None  # to the daemon
        self._time_limit = None  # a timer
        self._is_stopping = False
        self._kill_commands = do_nothing  # those that its script has started
        host.supervisor_loop.on_readable(listener.fileno(), self._accept)

    def die(self):
        host = self._host
        host.supervisors.remove(self)
        host.supervisor_loop.on_readable(self._listener.fileno(), None)
        self._listener.close()
        if self._channel:
            self._channel.close()
        self._kill_commands()
        if host.loop:
            for delay in (0, 0.05):  # the daemon reads the last message, and then the end of the stream
                host.loop.wake_after(delay)

    def _accept(self):
        if self._channel and not self.launch:  # the daemon has restarted before its launch was read
            self.die()
            return
        if self._channel:
            self._channel.close()
        sock, _ = self._listener.accept()
        self._channel = Channel(self._host.supervisor_loop, sock, decode_command, self._handle, self._on_daemon_gone)
        self._host.run_supervisors()

    def _on_daemon_gone(self):
        if not self.launch:
            self.die()

    def _handle(self, command):
        if isinstance(command, LaunchStep):
            self._start(command)
            self._set_state(command.desired_state)
        elif isinstance(command, SetStepState) and self.launch:
            self._set_state(command)

    def _start(self, launch):
        host = self._host
        self._result_file = Path(host.spool.path, step_directory_name(launch.step.key), RESULT_FILE)
        self._result_file.touch(exist_ok=False)
        host.cluster.checker.on_launch(host, launch)
        self.launch = launch
        self._kill_commands = host.cluster.workload.run_step(host, launch, self._finish)

    def _set_state(self, state):
        if self._is_stopping:
            return
        simulator = self._host.simulator
        loop = self._host.supervisor_loop
        if self._time_limit:
            self._time_limit.cancel()
        if state.stop:
            self._is_stopping = True
            loop.after(simulator.random.choice((0, 2, 30)), lambda: self._finish(TERMINATED))
        elif state.deadline:
            seconds_left = state.deadline - (EPOCH + simulator.now + NODE_CLOCK_SKEW)
            self._time_limit = loop.after(max(0, seconds_left), lambda: self._finish(TERMINATED, timed_out=True))

    def _finish(self, exit, timed_out=False):
        if self not in self._host.supervisors:
            return
        result = StepResult(self.launch.step.key, exit, timed_out)
        self._host.cluster.checker.on_step_end(result)
        self._result_file.write_bytes(encode(result))
        self._channel.send(StepEnded(self._host.name, result))
        self.die()


class Host:
    """A machine with one daemon, which may crash and restart, and with supervisors that outlive it."""

    def __init__(self, cluster, name):
        self.cluster = cluster
        self.simulator = cluster.simulator
        self.name = name
        # Of the daemon's current run.
        self.loop = None
        self.daemon = None
        self.rpc_server = None
        self.spool = None
        self.supervisors = []
        self.supervisor_loop = SimulatedLoop(self)
        self.to_slurmstepd, self._from_daemon = socket.socketpair()
        self._from_daemon.setblocking(False)

    def start(self):
        if not self.loop:
            self.loop = SimulatedLoop(self)
            self.loop.post(self._start_daemon)

    def crash(self, max_downtime=20):
        if self.loop:
            self.stop()
            self.simulator.within(max_downtime, self.start)

    def stop(self):
        loop = self.loop
        rpc_server = self.rpc_server
        self.loop = None
        self.rpc_server = None
        loop.kill()
        if self.daemon:
            self.spool.close()
        self.daemon = None
        if rpc_server:
            for connection_id in list(rpc_server.connections):
                rpc_server.disconnect(connection_id)
        self.run_supervisors()

    def close(self):
        if self.loop:
            self.stop()
        self.kill_supervisors()
        self.to_slurmstepd.close()
        self._from_daemon.close()

    def maybe_crash(self):
        """Called after each of the daemon's effects."""
        probability = self.cluster.crash_probability / 10
        if self.daemon and self.simulator.fault_occurs("crash between two effects", probability):
            raise Crash

    def run_supervisors(self):
        """Give the supervisors' loop a turn."""
        self.supervisor_loop.post(self._fork_supervisors)

    def kill_supervisors(self):
        self._fork_supervisors()
        for supervisor in list(self.supervisors):
            supervisor.die()

    def deliver(self, *message):
        """Hand a message from the network to the daemon."""
        if self.daemon:
            self.loop.post(lambda: self._on_data(*message))

    def _fork_supervisors(self):
        with contextlib.suppress(BlockingIOError):
            while True:
                _, fds, _, _ = socket.recv_fds(self._from_daemon, 1, 1)
                for fd in fds:
                    self.supervisors.append(FakeSupervisor(self, socket.socket(fileno=fd)))
                self.run_supervisors()


class ControllerHost(Host):
    def __init__(self, cluster):
        super().__init__(cluster, CONTROLLER)
        self.store = None
        self.disk_full_until = 0

    def _start_daemon(self):
        self.cluster.checker.on_controller_start()
        self.store = FaultyStore(self)
        self.daemon = controller.Controller(self.loop, self.cluster.config, self.store)
        for node in self.cluster.nodes.values():
            node.reconnect()

    def stop(self):
        super().stop()
        if self.store:
            self.store.close()
        self.store = None

    def connect_to_network(self, on_data):
        def send(name, data):
            node = self.cluster.nodes[name]
            self.cluster.transmit(node, lambda: node.deliver(data))
            self.maybe_crash()
            # ZeroMQ may or may not have noticed that a node's daemon has gone.
            return bool(node.loop) or self.simulator.random.random() < 0.5

        self._on_data = on_data
        return Stub(send=send)


class FaultyStore(SqliteStore):
    def __init__(self, host):
        super().__init__(host.cluster.config.settings.state_save_location)
        self._host = host

    def commit(self, writes, blobs):
        simulator = self._host.simulator
        crash_probability = self._host.cluster.crash_probability if writes else 0
        if writes and simulator.now < self._host.disk_full_until:
            simulator.counts["failed commit"] += 1
            raise StoreError("the disk is full")
        if simulator.fault_occurs("crash before a commit", crash_probability):
            raise Crash
        super().commit(writes, blobs)
        self._host.cluster.checker.on_commit(writes)
        if simulator.fault_occurs("crash after a commit", crash_probability):
            raise Crash


class NodeHost(Host):
    def __init__(self, cluster, name):
        super().__init__(cluster, name)
        self.boot_count = 0
        self.partitioned_until = 0  # from the controller
        self.partition_delays_messages = False  # as TCP does if the partition heals soon enough; or else they are lost

    def _start_daemon(self):
        self.cluster.starting_node = self
        (self.cluster.directory / self.name).mkdir(exist_ok=True)
        self.daemon = agent.NodeAgent(self.loop, self.cluster.config, self.name)
        self.reconnect()

    def connect_to_network(self, on_data, on_change):
        def send(data):
            self.cluster.transmit(self, lambda: self.cluster.controller.deliver(self.name, data))
            self.maybe_crash()

        self._on_data = on_data
        self._on_change = on_change
        return Stub(send=send)

    def reconnect(self):
        if self.daemon:
            self.loop.post(self._on_change)

    def reboot(self):
        """What the spool held was not synced, so any of it may be empty or gone."""
        self.crash(max_downtime=150)
        self.kill_supervisors()
        self.cluster.workload.kill_commands_on(self)
        self.boot_count += 1
        for path in sorted((self.cluster.directory / self.name).glob(f"*/{RESULT_FILE}")):
            fate = self.simulator.random.choice(("kept", "lost", "emptied"))
            if fate == "lost":
                path.unlink()
            elif fate == "emptied":
                path.write_bytes(b"")
