"""Asks the probe for scans and readings, and never waits for it.

Queries are answered one at a time, in order. Every query gets an answer: if the probe crashes or does not answer in
time, it is killed, and each detector that it had not got to has an error for its result.
"""

import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Sequence

import msgspec

from batchyard.client.transport.loop import EventLoop, Timer
from batchyard.daemon.common.process import log
from batchyard.daemon.slurmd.detection.detected import GPU_READINGS, DetectorResult, DeviceScan

_PROBE_MODULE = "batchyard.daemon.slurmd.detection.probe"

# In seconds:
_TIMEOUT = 30
_FIRST_TIMEOUT = 120  # for a new probe: without persistence mode, the driver takes several seconds to wake each GPU
_SLOW_WARNING_DELAY = 5  # after which whoever waits is told why
_RESTART_DELAY = 0.5


class _ProbeQuery:
    def __init__(self, detectors: Sequence[str], on_answer: Callable[[DeviceScan], object]) -> None:
        self.detectors = detectors
        self.on_answer = on_answer
        # NVIDIA's driver is the likeliest to hang, so it is asked last.
        self.asking_order = sorted(detectors, key=lambda name: name.startswith("nv"))
        self.received = bytearray()  # a line of JSON for each detector that has answered
        self.timers: list[Timer] = []

    @property
    def is_answered(self) -> bool:
        return self.received.count(b"\n") >= len(self.detectors)

    def results(self, error: str) -> DeviceScan:
        """`error` is the result of each detector that has not answered."""
        *lines, _incomplete = self.received.split(b"\n")
        scan = dict.fromkeys(self.detectors, DetectorResult(error=error))
        for detector, line in zip(self.asking_order, lines, strict=False):
            scan[detector] = msgspec.json.decode(line, type=DetectorResult)
        return scan


class ProbeClient:
    """The probe stays between queries, since starting one costs far more than asking it."""

    def __init__(self, loop: EventLoop) -> None:
        self._loop = loop
        self._process: subprocess.Popen[bytes] | None = None  # the last probe, which may have been killed
        self._socket: socket.socket | None = None  # None while no probe is running
        self._queries: deque[_ProbeQuery] = deque()  # the first is under way

    def ask(self, detectors: Sequence[str], on_answer: Callable[[DeviceScan], object]) -> None:
        self._queries.append(_ProbeQuery(detectors, on_answer))
        if len(self._queries) == 1:
            self._begin_query()

    def stop_if_idle(self) -> None:
        """Make the probe let go of the devices, unless it has more to answer. The next query starts another."""
        if not self._queries:
            self._kill_probe()

    def _begin_query(self) -> None:
        timeout = _TIMEOUT if self._socket else _FIRST_TIMEOUT
        timer = self._loop.after(timeout, lambda: self._end_query(error="the driver does not answer"))
        self._queries[0].timers.append(timer)
        self._send_query()

    def _send_query(self) -> None:
        query = self._queries[0]
        try:
            sock = self._socket or self._start_probe()
            sock.sendall(f"{' '.join(query.asking_order)}\n".encode())
        except OSError:  # the last probe may still be dying
            self._kill_probe()
            query.timers.append(self._loop.after(_RESTART_DELAY, self._send_query))
            return
        self._loop.on_readable(sock.fileno(), lambda: self._read_answer(sock))

    def _read_answer(self, sock: socket.socket) -> None:
        query = self._queries[0]
        try:
            data = sock.recv(1 << 20)
        except OSError:
            data = b""
        query.received += data
        if not data or query.is_answered:
            self._end_query(error="detection has crashed")

    def _end_query(self, error: str) -> None:
        """`error` is the result of the detectors that have not answered, if there are any."""
        query = self._queries.popleft()
        for timer in query.timers:
            timer.cancel()
        if self._socket:
            self._loop.on_readable(self._socket.fileno(), None)
        if not query.is_answered:
            self._kill_probe()
        if self._queries:
            self._begin_query()
        query.on_answer(query.results(error))

    def _start_probe(self) -> socket.socket:
        if self._process and self._process.poll() is None:
            raise OSError("the last probe is stuck in the kernel")
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", _PROBE_MODULE],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
            )
        self._socket = ours
        return ours

    def _kill_probe(self) -> None:
        if self._socket and self._process:
            self._socket.close()
            self._socket = None
            self._process.kill()
            self._loop.after(1, self._process.poll)  # reaps it


def scan(detectors: Sequence[str]) -> DeviceScan:
    """Ask a new probe, and wait for it. This is for a caller that has nothing else to do meanwhile."""
    if not detectors:
        return {}
    loop = EventLoop()
    results: DeviceScan = {}
    probe = ProbeClient(loop)
    probe.ask(detectors, results.update)
    warning = "waiting for the GPU driver, which is slow without persistence mode"
    loop.after(_SLOW_WARNING_DELAY, lambda: log.warning(warning))
    loop.run(until=lambda: results)
    probe.stop_if_idle()
    for detector, result in results.items():
        if result.error and detector != GPU_READINGS:
            log.warning("AutoDetect=%s: %s", detector, result.error)
    return results
