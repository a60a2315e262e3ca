"""What a node really has, for as long as its daemon runs."""

import os
from collections.abc import Callable
from pathlib import Path

import msgspec

from batchyard.client.wire.loop import Callback, Loop, Timer
from batchyard.conf.records import Config, Device, NodeConf, Settings
from batchyard.daemon.node import hardware
from batchyard.daemon.node.detection import census, limits, prober, visibility
from batchyard.daemon.node.detection.card import METER, Survey
from batchyard.daemon.node.detection.census import Census
from batchyard.daemon.process import log
from batchyard.daemon.step.context import entry_key
from batchyard.sched.model.node import heartbeat_interval
from batchyard.sched.model.telemetry import Reading

_CENSUS = "cards.json"  # in the spool
_READING_INTERVAL = 5  # seconds
_READINGS_A_SECOND = 200  # in the whole cluster, since each may become a report


class Inventory:
    """`on_change` is called when `devices` has changed by itself."""

    def __init__(self, loop: Loop, node: NodeConf, on_change: Callback, config: Config | None = None) -> None:
        self._loop, self._on_change, self._prober = loop, on_change, prober.Prober(loop)
        self._spool = Path(node.path(config.settings.spool_dir)) if config else None
        self._census, self._reconfigured = self._recall(), False
        self._survey = {} if hardware.stand_ins(config) else prober.survey(hardware.detectors(node))
        self.devices: tuple[Device, ...] = ()
        self._adopt(node, config)
        self._next_check: Timer | None = loop.after(self._interval, self._check)  # None while one is under way

    @property
    def reported(self) -> tuple[Device, ...]:
        return () if self.devices == self._node.hardware.devices else self.devices

    @property
    def reading_interval(self) -> float:
        """Beside a card that waits for a reset, each question costs a new probe."""
        return self._reading_interval if self._reading_interval and not self._ailing else self._interval

    def read(self, answer: Callable[[dict[int, Reading]], object]) -> None:
        """How busy the GPUs are now, by position."""

        def answered(survey: Survey) -> None:
            self._let_go()
            found = survey[METER].readings
            answer({position: found[each.uuid] for position, each in enumerate(self.devices) if each.uuid in found})

        if self._reading_interval:
            self._prober.ask([METER], answered)
        else:
            answer({})

    def configure(self, node: NodeConf, config: Config | None = None) -> None:
        """Goes by the last survey, until a new one is in."""
        self._adopt(node, config)
        self._reconfigured = True
        if self._next_check:
            self._next_check.cancel()
            self._check()

    def _adopt(self, node: NodeConf, config: Config | None) -> None:
        stand_ins = hardware.stand_ins(config)
        settings = config.settings if config else Settings()
        self._node, self._interval = node, heartbeat_interval(settings)
        self._detectors = [] if stand_ins else hardware.detectors(node)
        metered = "nvml" in self._detectors and "disablegpuacct" not in settings.gather_parameters
        pace = max(_READING_INTERVAL, len(config.nodes if config else ()) / _READINGS_A_SECOND)
        self._reading_interval = min(pace, settings.sample_interval) if metered else 0
        self.cpus, self.memory = limits.cpus(), limits.memory()
        self._survey = stand_ins or {name: self._survey.get(name, prober.UNASKED) for name in self._detectors}
        self._settle(may_forget=True)

    def _check(self) -> None:
        if self._detectors:
            self._next_check, may_forget, self._reconfigured = None, self._reconfigured, False
            self._prober.ask(self._detectors, lambda survey: self._checked(survey, may_forget))
        else:
            self._prober.dismiss()

    def _checked(self, survey: Survey, may_forget: bool) -> None:
        self._next_check = self._loop.after(0 if self._reconfigured else self._interval, self._check)
        before = self.devices
        if list(survey) == self._detectors and survey != self._survey:
            self._survey = survey
            self._settle(may_forget)
        self._let_go()
        if self.devices != before:
            self._on_change()

    @property
    def _ailing(self) -> bool:
        return any(device.fault and not visibility.is_hidden(device) for device in self.devices)

    def _let_go(self) -> None:
        if self._ailing or not self._detectors:
            self._prober.dismiss()  # a card that is held open cannot be reset, and NVML sees no new one

    def _settle(self, may_forget: bool) -> None:
        devices, cards = hardware.match(self._node, census.updated(self._census, self._survey))
        if may_forget and self._census and self._idle():
            afresh = hardware.match(self._node, census.updated({}, self._survey))
            if _faults(afresh[0]) < max(1, _faults(devices)):  # cards were replaced, or sliced anew
                devices, cards = afresh
        faults = [device.fault for device in self.devices] + [""] * len(devices)
        for configured, device, fault in zip(self._node.hardware.devices, devices, faults, strict=False):
            if device.fault != fault:
                state = f"withdrawn: {device.fault}" if device.fault else "well again"
                log.warning("%s %d is %s", device.name, configured.index, state)
        self.devices = devices
        if cards != self._census:
            self._census = cards
            self._remember()

    def _idle(self) -> bool:
        return not self._spool or not any(map(entry_key, os.listdir(self._spool)))

    def _recall(self) -> Census:
        try:
            return msgspec.json.decode((self._spool / _CENSUS).read_bytes(), type=Census) if self._spool else {}
        except (OSError, msgspec.DecodeError):
            return {}

    def _remember(self) -> None:
        if self._spool:
            try:
                (fresh := self._spool / f"{_CENSUS}.new").write_bytes(msgspec.json.encode(self._census))
                fresh.replace(self._spool / _CENSUS)
            except OSError as error:
                log.error("cannot note the order of the devices in %s: %s", self._spool, error.strerror)


def _faults(devices: tuple[Device, ...]) -> int:
    return sum(bool(device.fault) for device in devices)
