"""Puts questions to a probe, and never waits for it."""

import contextlib
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Sequence

import msgspec

from batchyard.client.transport.loop import EventLoop
from batchyard.daemon.common.process import log
from batchyard.daemon.slurmd.detection.detected import METER, DetectorResult, DeviceScan

_TIMEOUT = 30  # seconds
_FIRST_TIMEOUT = 120  # for a new probe: without persistence mode, the driver takes several seconds to wake each card
_SLOW = 5  # seconds, after which whoever waits is told why
UNASKED = DetectorResult(error="it has not been looked for yet")
_RETRY = 0.5
_PROBE = "batchyard.daemon.slurmd.detection.probe"


class Prober:
    """The probe stays between questions, since starting one costs far more than asking it."""

    def __init__(self, loop: EventLoop) -> None:
        self._loop = loop
        self._process: subprocess.Popen[bytes] | None = None
        self._link: socket.socket | None = None
        self._questions: deque[tuple[Sequence[str], Callable[[DeviceScan], object]]] = deque()  # the first is under way

    def ask(self, detectors: Sequence[str], answer: Callable[[DeviceScan], object]) -> None:
        self._questions.append((detectors, answer))
        if len(self._questions) == 1:
            self._put(detectors, answer)

    def dismiss(self) -> None:
        """Makes the probe let go of the cards, unless it has more to answer. The next question starts another."""
        if not self._questions:
            self._kill()

    def _put(self, detectors: Sequence[str], answer: Callable[[DeviceScan], object]) -> None:
        order = sorted(detectors, key=lambda name: name.startswith("nv"))  # the likeliest to hang goes last
        received = bytearray()

        def finish(excuse: str = "the driver does not answer") -> None:
            timer.cancel()
            retry.cancel()
            findings = dict(zip(order, _findings(received), strict=False))
            if self._link:
                self._loop.on_readable(self._link.fileno(), None)
            if len(findings) < len(order):
                self._kill()
            self._questions.popleft()
            if self._questions:
                self._put(*self._questions[0])
            answer({name: findings.get(name, DetectorResult(error=excuse)) for name in detectors})

        timer = retry = self._loop.after(_TIMEOUT if self._link else _FIRST_TIMEOUT, finish)

        def read(link: socket.socket) -> None:
            data = b""
            with contextlib.suppress(OSError):
                received.extend(data := link.recv(1 << 20))
            if not data or len(_findings(received)) == len(order):
                finish("detection has crashed")

        def send() -> None:
            nonlocal retry
            try:
                link = self._link or self._start()
                link.sendall(f"{' '.join(order)}\n".encode())
            except OSError:  # the last probe may still be dying
                self._kill()
                retry = self._loop.after(_RETRY, send)
            else:
                self._loop.on_readable(link.fileno(), lambda: read(link))

        send()

    def _kill(self) -> None:
        if self._link and self._process:
            self._link.close()
            self._link = None
            self._process.kill()
            self._loop.after(1, self._process.poll)

    def _start(self) -> socket.socket:
        if self._process and self._process.poll() is None:
            raise OSError("the last probe is stuck in the kernel")
        ours, theirs = socket.socketpair()
        with theirs:
            argv, nowhere = [sys.executable, "-P", "-m", _PROBE], subprocess.DEVNULL
            self._process = subprocess.Popen(argv, stdin=theirs.fileno(), stdout=nowhere, stderr=nowhere, cwd="/")
        self._link = ours
        return ours


def survey(detectors: Sequence[str]) -> DeviceScan:
    """For a caller that has nothing else to do meanwhile."""
    loop, found = EventLoop(), DeviceScan()
    if detectors:
        prober = Prober(loop)
        prober.ask(detectors, found.update)
        loop.after(_SLOW, lambda: log.warning("waiting for the GPU driver, which is slow without persistence mode"))
        loop.run(until=lambda: found)
        prober.dismiss()
    for detector, finding in found.items():
        if finding.error and detector != METER:
            log.warning("AutoDetect=%s: %s", detector, finding.error)
    return found


def _findings(received: bytearray) -> list[DetectorResult]:
    return [msgspec.json.decode(line, type=DetectorResult) for line in received.split(b"\n")[:-1]]
