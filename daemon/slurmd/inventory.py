"""What a node really has, for as long as its daemon runs.

The inventory surveys the drivers at each heartbeat, and matches the cards that they list to the devices of the conf. A
card keeps its position among those devices, also across restarts, since jobs hold devices by position. Positions are
given out afresh only at a start or a reconfigure, on an idle node, and only if that puts more devices into service.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from batchyard.client.transport.channel import host_id
from batchyard.client.transport.loop import Callback, EventLoop, Timer
from batchyard.conf.records import Config, Device, NodeConf
from batchyard.daemon.common.process import log
from batchyard.daemon.slurmd import hardware
from batchyard.daemon.slurmd.detection import history, limits, prober, visibility
from batchyard.daemon.slurmd.detection.detected import METER, DeviceScan, identity
from batchyard.daemon.slurmd.detection.history import KnownDevices
from batchyard.daemon.slurmd.detection.matching import MatchedDevices
from batchyard.daemon.slurmd.detection.memory_errors import MemoryErrors
from batchyard.daemon.slurmstepd.context import parse_step_directory_name
from batchyard.sched.model.node import heartbeat_interval
from batchyard.sched.model.telemetry import GpuLoad, GpuReading

_CENSUS, _MEMORY_ERRORS = "cards.json", "memory-errors.json"  # in the spool
_METERED = {"nvml", "rsmi"}  # the detectors whose cards can be read
_READING_INTERVAL = 5  # seconds
_READINGS_A_SECOND = 200  # in the whole cluster, since each may become a report

_Kept = TypeVar("_Kept")


class HardwareInventory:
    """`on_change` is called when `devices` has changed by itself."""

    def __init__(self, loop: EventLoop, node: NodeConf, on_change: Callback, config: Config) -> None:
        self._loop, self._on_change, self._prober = loop, on_change, prober.Prober(loop)
        self._spool = Path(node.path(config.settings.spool_dir))
        self._census: KnownDevices = self._recall(_CENSUS, KnownDevices) or {}
        self._reconfigured = False
        self.devices: tuple[Device, ...] = ()
        detectors = [] if hardware.stand_ins(config) else hardware.detectors(node)
        self._survey = prober.survey([*detectors, METER] if _METERED.intersection(detectors) else detectors)
        first_readings = self._survey.get(METER, prober.UNASKED).readings
        self._adopt(node, config)
        self.first_readings = self._by_position(first_readings)  # so that not even the first job gets a busy card
        self._next_check: Timer | None = loop.after(self._interval, self._check)  # None while one is under way

    @property
    def reported(self) -> tuple[Device, ...]:
        return () if self.devices == self._node.hardware.devices else self.devices

    @property
    def reading_interval(self) -> float:
        """Beside a card that waits for a reset, each question costs a new probe."""
        return self._interval if self._ailing or not self._readable else self._reading_interval

    def read(self, answer: Callable[[dict[int, GpuReading]], object]) -> None:
        """How the GPUs are used now, by position."""

        def answered(survey: DeviceScan) -> None:
            self._let_go()
            answer(self._by_position(survey[METER].readings))

        if self._readable:
            self._prober.ask([METER], answered)
        else:
            answer({})

    def configure(self, node: NodeConf, config: Config) -> None:
        """Goes by the last survey, until a new one is in."""
        self._adopt(node, config)
        self._reconfigured = True
        if self._next_check:
            self._next_check.cancel()
            self._check()

    def _by_position(self, readings: dict[str, GpuReading]) -> dict[int, GpuReading]:
        found = {position: readings.get(identity(device)) for position, device in enumerate(self.devices)}
        return {
            position: reading if self._accounting else replace(reading, load=GpuLoad(), processes=None)
            for position, reading in found.items()
            if reading
        }

    def _adopt(self, node: NodeConf, config: Config) -> None:
        stand_ins, settings = hardware.stand_ins(config), config.settings
        self._node, self._config = hardware.with_stand_in_files(node, config), config
        self._interval = heartbeat_interval(settings)
        self._detectors = [] if stand_ins else hardware.detectors(node)
        self._readable = bool(_METERED.intersection(self._detectors))
        self._accounting = settings.sample_interval > 0 and "disablegpuacct" not in settings.gather_parameters
        pace = max(_READING_INTERVAL, len(config.nodes) / _READINGS_A_SECOND)
        self._reading_interval = min(pace, settings.sample_interval or pace)
        self.cpus, self.memory = limits.cpus(), limits.memory()
        self._survey = stand_ins or {name: self._survey.get(name, prober.UNASKED) for name in self._detectors}
        self._settle(may_rearrange=True)

    def _check(self) -> None:
        reconfigured = self._reconfigured
        self._next_check, self._reconfigured = None, False
        if self._detectors:
            self._prober.ask(self._detectors, lambda survey: self._checked(survey, reconfigured))
        else:  # device files may still come and go
            self._checked(self._survey, reconfigured)

    def _checked(self, survey: DeviceScan, reconfigured: bool) -> None:
        self._next_check = self._loop.after(0 if self._reconfigured else self._interval, self._check)
        before = self.devices
        if list(survey) == self._detectors:  # or else the conf has changed meanwhile
            self._survey = survey
        self._settle(may_rearrange=reconfigured)
        self._let_go()
        if self.devices != before:
            self._on_change()

    @property
    def _ailing(self) -> bool:
        return any(device.fault and not visibility.is_hidden(device) for device in self.devices)

    def _let_go(self) -> None:
        if self._ailing or not self._detectors:
            self._prober.dismiss()  # a card that is held open cannot be reset, and NVML sees no new one

    def _settle(self, may_rearrange: bool) -> None:
        match = self._match(self._with_memory_errors(self._survey), may_rearrange)
        faults = {position: device.fault for position, device in enumerate(self.devices)}
        for position, device in enumerate(match.devices):
            if device.fault != faults.get(position, ""):
                state = f"withdrawn: {device.fault}" if device.fault else "well again"
                log.warning("%s %d is %s", device.name, device.index, state)
        self.devices = match.devices
        if match.census != self._census:
            self._census = match.census
            self._remember(_CENSUS, self._census)

    def _match(self, survey: DeviceScan, may_rearrange: bool) -> MatchedDevices:
        def matched(cards: KnownDevices) -> MatchedDevices:
            return hardware.match(self._node, cards, self._config)

        best = matched(history.updated(self._census, survey))
        if not (may_rearrange and self._census and self._idle()):
            return best
        # Cards may have been replaced or sliced anew, or slurmd may have been given others.
        renewed = matched(history.renewed(self._census, survey))
        if not renewed.faults:
            return renewed
        return min(best, renewed, matched(history.updated({}, survey)), key=lambda match: match.faults)

    def _idle(self) -> bool:
        return not any(map(parse_step_directory_name, os.listdir(self._spool)))

    def _with_memory_errors(self, survey: DeviceScan) -> DeviceScan:
        recorded = self._recall(_MEMORY_ERRORS, MemoryErrors) or MemoryErrors()
        errors = recorded.with_those_of(survey, boot=host_id().partition("/")[0])
        if errors != recorded:
            self._remember(_MEMORY_ERRORS, errors)
        return errors.applied_to(survey, self._spool / _MEMORY_ERRORS)

    def _recall(self, name: str, kind: type[_Kept]) -> _Kept | None:
        try:
            return msgspec.json.decode((self._spool / name).read_bytes(), type=kind)
        except (OSError, msgspec.DecodeError):
            return None

    def _remember(self, name: str, value: object) -> None:
        try:
            fresh = self._spool / f"{name}.new"
            fresh.write_bytes(msgspec.json.encode(value))
            fresh.replace(self._spool / name)
        except OSError as error:
            log.error("cannot write %s in %s: %s", name, self._spool, error.strerror)
