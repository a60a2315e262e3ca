"""The real daemons, with their real store and spool, on pretend machines.

Pretended are the clocks, the network, the doors' sockets and the supervisors.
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
from simulation.faults.stage import EPOCH, Crash, Life

from batchyard.client.transport.channel import Channel
from batchyard.client.transport.codec import decoder, encode
from batchyard.client.transport.local_rpc import RpcResponse
from batchyard.daemon.slurmctld import controller, engine
from batchyard.daemon.slurmctld.rpc import pending
from batchyard.daemon.slurmctld.store.protocol import StoreError
from batchyard.daemon.slurmctld.store.sqlite.store import SqliteStore
from batchyard.daemon.slurmd import agent, controller_connection
from batchyard.daemon.slurmd.spool import Spool
from batchyard.daemon.slurmstepd import process_tree
from batchyard.daemon.slurmstepd.context import RESULT_FILE, NodeContext, step_directory_name
from batchyard.sched.model.events import StepEnded
from batchyard.sched.model.job import Exit
from batchyard.sched.model.node import CONTROLLER
from batchyard.sched.model.node_commands import AnyStepCommand, LaunchStep, SetStepState
from batchyard.sched.model.step import StepResult

decode_order, decode_response = decoder(AnyStepCommand), decoder(RpcResponse)
NODE_SKEW = -5000  # the nodes' clocks are far from the controller's


@contextlib.contextmanager
def pretending(site):
    """Each stand-in finds its machine through the loop that it is given."""
    stage = site.stage
    stand_ins = {
        (engine, "time"): Stub(
            perf_counter_ns=time.perf_counter_ns,
            monotonic=lambda: stage.now,
            time=lambda: EPOCH + stage.now + site.clock_error,
        ),
        (agent, "time"): Stub(time=lambda: EPOCH + stage.now + NODE_SKEW),
        (agent, "psutil"): Stub(boot_time=int, virtual_memory=lambda: Stub(available=0)),
        (agent, "host_id"): lambda: f"boot{site.current.boots}/",
        (agent, "HardwareInventory"): lambda *_: Stub(
            cpus=0, memory=0, devices=(), devices_to_report=(), configure=lambda *_: None
        ),
        (agent, "GpuMonitor"): lambda *_: Stub(utilization=(), processes=()),
        (agent, "make_context"): lambda config, name, _: NodeContext(
            "", config.settings, str(site.folder / name), name
        ),
        (agent, "read_conf"): lambda *_, **__: site.config,
        (controller, "NodeListener"): lambda life, _, on_data: life.machine.plug_in(on_data),
        (controller_connection, "ControllerSocket"): lambda life, _, __, on_data, on_change, ___: life.machine.plug_in(
            on_data, on_change
        ),
        (process_tree, "processes_of_step"): lambda _: set(),
        **{(module, "ForkServerManager"): lambda *_: Stub(configure=id) for module in (controller, agent)},
        **{(module, "LocalRpcServer"): Door for module in (pending, controller_connection)},
        **{(module, "Spool"): PretendSpool for module in (controller, agent)},
    }
    with contextlib.ExitStack() as stack:
        for (module, name), stand_in in stand_ins.items():
            stack.enter_context(mock.patch.object(module, name, stand_in))
        yield


class Door:
    def __init__(self, life, _conf, _name, on_call, on_hangup):
        self.connections, self._numbers = {}, itertools.count(1)
        self._life, self._on_call, self._on_hangup = life, on_call, on_hangup
        life.machine.door = self

    def knock(self, command):
        """Gives the function that hangs up."""
        number = next(self._numbers)
        self.connections[number] = command
        self._life.post(lambda: number in self.connections and self._on_call(number, command.user, command.knock))
        return lambda: self._life.post(lambda: self.connections.pop(number, None) and self._on_hangup(number))

    def respond(self, number, response, last):
        if command := self.connections.pop(number, None) if last else self.connections.get(number):
            command.receive(decode_response(response if isinstance(response, Raw) else encode(response)))
        self._life.machine.risk()

    def disconnect(self, number):
        if command := self.connections.pop(number, None):
            command.retry()


class PretendSpool(Spool):
    """Only the process that forks supervisors is pretended."""

    def __init__(self, life, context, *callbacks):
        self.machine, self.path = life.machine, context.spool
        super().__init__(life, context, *callbacks)
        life.machine.spool = self
        life.machine.stir()

    def start_slurmstepd(self):
        return self.machine.to_spawner

    def handle(self, order):
        super().handle(order)
        self.machine.stir()
        self.machine.risk()

    def close(self):
        os.close(self._spool_fd)


class Supervisor:
    def __init__(self, machine, listener):
        self.machine, self.listener, self.launch = machine, listener, None
        self._channel = self._limit = self._stopping = None
        self._abort = list
        machine.processes.on_readable(listener.fileno(), self._accept)

    def _accept(self):
        if self._channel and not self.launch:  # the daemon has restarted before its launch was read
            self.die()
            return
        if self._channel:
            self._channel.close()
        sock = self.listener.accept()[0]
        self._channel = Channel(
            self.machine.processes, sock, decode_order, self._obey, lambda: self.launch or self.die()
        )
        self.machine.stir()

    def _obey(self, order):
        if isinstance(order, LaunchStep):
            self._result = Path(self.machine.spool.path, step_directory_name(order.step.key), RESULT_FILE)
            self._result.touch(exist_ok=False)
            self.machine.site.witness.launched(self.machine, order)
            self.launch, order = order, order.desired_state
            self._abort = self.machine.site.users.run(self.machine, self.launch, self._finish)
        if isinstance(order, SetStepState) and self.launch and not self._stopping:
            stage, loop = self.machine.site.stage, self.machine.processes
            if self._limit:
                self._limit.cancel()
            if order.stop:
                self._stopping = loop.after(stage.random.choice((0, 2, 30)), lambda: self._finish(Exit(0, 15)))
            elif order.deadline:
                left = order.deadline - (EPOCH + stage.now + NODE_SKEW)
                self._limit = loop.after(max(0, left), lambda: self._finish(Exit(0, 15), timed_out=True))

    def _finish(self, exit, timed_out=False):
        if self in self.machine.supervisors:
            result = StepResult(self.launch.step.key, exit, timed_out)
            self.machine.site.witness.ended(self.machine, result)
            self._result.write_bytes(encode(result))
            self._channel.send(StepEnded(self.machine.name, result))
            self.die()

    def die(self):
        self.machine.supervisors.remove(self)
        self.machine.processes.on_readable(self.listener.fileno(), None)
        self.listener.close()
        if self._channel:
            self._channel.close()
        self._abort()
        if self.machine.life:
            for delay in (0, 0.05):  # it reads the last message, and then the end of the stream
                self.machine.life.after(delay, list)


class Machine:
    def __init__(self, site, name):
        self.site, self.stage, self.name, self.boots = site, site.stage, name, 0
        self.life = self.door = self.spool = self.daemon = None
        self.supervisors, self.processes = [], Life(site.stage, None)
        self.to_spawner, self._spawner = socket.socketpair()
        self._spawner.setblocking(False)
        self.cut_until, self.holds_back = 0, False

    def start(self):
        if not self.life:
            self.life = Life(self.stage, self.crash)
            self.life.machine = self
            self.life.post(self._start)

    def crash(self, longest=20):
        if self.life:
            self.stop()
            self.stage.within(longest, self.start)

    def stop(self):
        life, door, self.life, self.door = self.life, self.door, None, None
        life.end()
        if self.daemon:
            self.spool.close()
        self.daemon = None
        for number in list(door.connections) if door else ():
            door.disconnect(number)
        self.stir()

    def close(self):
        if self.life:
            self.stop()
        self.kill_supervisors()
        self.to_spawner.close()
        self._spawner.close()

    def risk(self):
        if self.daemon and self.stage.happens("crash between two effects", self.site.crashes / 10):
            raise Crash

    def stir(self):
        """Gives the supervisors a turn."""
        self.processes.post(self._spawn)

    def kill_supervisors(self):
        self._spawn()
        for supervisor in list(self.supervisors):
            supervisor.die()

    def _spawn(self):
        with contextlib.suppress(BlockingIOError):
            while True:
                for fd in socket.recv_fds(self._spawner, 1, 1)[1]:
                    self.supervisors.append(Supervisor(self, socket.socket(fileno=fd)))
                self.stir()

    def deliver(self, *message):
        if self.daemon:
            self.life.post(lambda: self._on_data(*message))


class Head(Machine):
    def __init__(self, site):
        super().__init__(site, CONTROLLER)
        self.store, self.full_until = None, 0

    def _start(self):
        self.site.witness.controller_started()
        self.store = FallibleStore(self)
        self.daemon = controller.Controller(self.life, self.site.config, self.store)
        for node in self.site.nodes.values():
            node.reconnect()

    def stop(self):
        super().stop()
        if self.store:
            self.store.close()
        self.store = None

    def plug_in(self, on_data):
        def send(name, data):
            node = self.site.nodes[name]
            self.site.carry(node, lambda: node.deliver(data))
            self.risk()
            return bool(node.life) or self.stage.random.random() < 0.5

        self._on_data = on_data
        return Stub(send=send)


class FallibleStore(SqliteStore):
    def __init__(self, head):
        super().__init__(head.site.config.settings.state_save_location)
        self.head = head

    def commit(self, writes, blobs):
        stage, odds = self.head.stage, self.head.site.crashes * bool(writes)
        if writes and stage.now < self.head.full_until:
            stage.counts["failed commit"] += 1
            raise StoreError("the disk is full")
        if stage.happens("crash before a commit", odds):
            raise Crash
        super().commit(writes, blobs)
        self.head.site.witness.committed(writes)
        if stage.happens("crash after a commit", odds):
            raise Crash


class Node(Machine):
    def _start(self):
        self.site.current = self
        (self.site.folder / self.name).mkdir(exist_ok=True)
        self.daemon = agent.NodeAgent(self.life, self.site.config, self.name)
        self.reconnect()

    def plug_in(self, on_data, on_change):
        def send(data):
            self.site.carry(self, lambda: self.site.head.deliver(self.name, data))
            self.risk()

        self._on_data, self._on_change = on_data, on_change
        return Stub(send=send)

    def reconnect(self):
        if self.daemon:
            self.life.post(self._on_change)

    def reboot(self):
        """What the spool held was not synced, so any of it may be empty or gone."""
        self.crash(longest=150)
        self.kill_supervisors()
        self.site.users.die_with(self)
        self.boots += 1
        for path in sorted((self.site.folder / self.name).glob(f"*/{RESULT_FILE}")):
            self.stage.random.choice((list, path.unlink, lambda path=path: path.write_bytes(b"")))()
