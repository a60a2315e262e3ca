"""What a node really has, for as long as its slurmd runs.

The inventory scans the drivers at each heartbeat, and matches the devices that they list to those of the conf. A device
that has a fault, or has gone, is withdrawn until it is well again.

A device keeps its position among the conf's, also across restarts, since jobs hold devices by position. Positions are
given out afresh only at a start or a reconfigure, on an idle node, and only if that puts more devices into service.
"""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from batchyard.client.transport.channel import host_id
from batchyard.client.transport.loop import Callback, EventLoop, Timer
from batchyard.conf.records import Config, Device, NodeConf
from batchyard.daemon.common.process import log
from batchyard.daemon.slurmd import hardware
from batchyard.daemon.slurmd.detection import history, probe_client, system, visibility
from batchyard.daemon.slurmd.detection.detected import GPU_READINGS, DetectorResult, DeviceScan, reading_key
from batchyard.daemon.slurmd.detection.history import KnownDevices, MemoryErrors
from batchyard.daemon.slurmd.detection.matching import MatchedDevices
from batchyard.daemon.slurmd.detection.probe_client import ProbeClient
from batchyard.daemon.slurmstepd.context import parse_step_directory_name
from batchyard.sched.model.node import heartbeat_interval
from batchyard.sched.model.telemetry import GpuLoad, GpuReading

# Files in the spool.
_KNOWN_DEVICES_FILE = "cards.json"
_MEMORY_ERRORS_FILE = "memory-errors.json"

_DETECTORS_WITH_READINGS = {"nvml", "rsmi"}
_MIN_READING_INTERVAL = 5  # seconds
_MAX_READINGS_PER_SECOND = 200  # in the whole cluster, since each may become a report
_NOT_SCANNED = DetectorResult(error="it has not been looked for yet")

_Saved = TypeVar("_Saved")


class HardwareInventory:
    """`on_change` is called when `devices` has changed by itself, and not by a call of `configure`."""

    def __init__(self, loop: EventLoop, node: NodeConf, on_change: Callback, config: Config) -> None:
        self.devices: tuple[Device, ...] = ()  # the conf's, completed by detection
        self._loop = loop
        self._on_change = on_change
        self._probe = ProbeClient(loop)
        self._spool = Path(node.path(config.settings.spool_dir))
        self._known: KnownDevices = self._load(_KNOWN_DEVICES_FILE, KnownDevices) or {}
        self._was_reconfigured = False  # since the last scan began

        queries = [] if hardware.fake_scan(config) else hardware.detectors(node)
        if _DETECTORS_WITH_READINGS.intersection(queries):
            queries.append(GPU_READINGS)
        self._scan = probe_client.scan(queries)  # the latest
        readings = self._scan.get(GPU_READINGS, _NOT_SCANNED).readings
        self._apply_config(node, config)
        self.first_readings = self._by_position(readings)  # so that not even the first job gets a busy GPU
        self._scan_timer: Timer | None = loop.after(self._scan_interval, self._start_scan)  # None during a scan

    @property
    def devices_to_report(self) -> tuple[Device, ...]:
        """Empty if they are just as the conf has them."""
        return () if self.devices == self._node.hardware.devices else self.devices

    @property
    def reading_interval(self) -> float:
        """Readings are rare beside a device that waits for a reset, since each then costs a new probe."""
        if self._has_faulty_device() or not self._has_readings:
            return self._scan_interval
        return self._usual_reading_interval

    def read_gpus(self, on_readings: Callable[[dict[int, GpuReading]], object]) -> None:
        """Find out how the GPUs are used now. `on_readings` gets the answer, by position."""

        def on_answer(answer: DeviceScan) -> None:
            self._stop_probe_if_in_the_way()
            on_readings(self._by_position(answer[GPU_READINGS].readings))

        if self._has_readings:
            self._probe.ask([GPU_READINGS], on_answer)
        else:
            on_readings({})

    def configure(self, node: NodeConf, config: Config) -> None:
        """The new conf is matched to the last scan, until a new scan is in."""
        self._apply_config(node, config)
        self._was_reconfigured = True
        if self._scan_timer:
            self._scan_timer.cancel()
            self._start_scan()

    def _apply_config(self, node: NodeConf, config: Config) -> None:
        settings = config.settings
        fake_scan = hardware.fake_scan(config)
        self._node = hardware.with_stand_in_files(node, config)
        self._config = config
        self._detectors = [] if fake_scan else hardware.detectors(node)
        self._scan_interval = heartbeat_interval(settings)
        self._has_readings = bool(_DETECTORS_WITH_READINGS.intersection(self._detectors))
        self._accounts_for_gpus = settings.sample_interval > 0 and "disablegpuacct" not in settings.gather_parameters
        interval = max(_MIN_READING_INTERVAL, len(config.nodes) / _MAX_READINGS_PER_SECOND)
        self._usual_reading_interval = min(interval, settings.sample_interval or interval)
        self.cpus = system.available_cpus()
        self.memory = system.available_memory()
        self._scan = fake_scan or {name: self._scan.get(name, _NOT_SCANNED) for name in self._detectors}
        self._update_devices(may_reposition=True)

    def _by_position(self, readings: dict[str, GpuReading]) -> dict[int, GpuReading]:
        """Without GPU accounting, a reading keeps only its list of compute processes."""
        found = {}
        for position, device in enumerate(self.devices):
            if reading := readings.get(reading_key(device)):
                if not self._accounts_for_gpus:
                    reading = replace(reading, load=GpuLoad(), processes=None)
                found[position] = reading
        return found

    # Scanning

    def _start_scan(self) -> None:
        on_scan = partial(self._on_scan, may_reposition=self._was_reconfigured)
        self._scan_timer = None
        self._was_reconfigured = False
        if self._detectors:
            self._probe.ask(self._detectors, on_scan)
        else:  # device files may still come and go
            on_scan(self._scan)

    def _on_scan(self, scan: DeviceScan, may_reposition: bool) -> None:
        self._scan_timer = self._loop.after(0 if self._was_reconfigured else self._scan_interval, self._start_scan)
        if list(scan) == self._detectors:  # or else the conf has changed meanwhile
            self._scan = scan
        devices_before = self.devices
        self._update_devices(may_reposition)
        self._stop_probe_if_in_the_way()
        if self.devices != devices_before:
            self._on_change()

    def _has_faulty_device(self) -> bool:
        return any(device.fault and not visibility.is_hidden(device) for device in self.devices)

    def _stop_probe_if_in_the_way(self) -> None:
        """A GPU that the probe holds open cannot be reset, and NVML sees no new one until it starts again."""
        if self._has_faulty_device() or not self._detectors:
            self._probe.stop_if_idle()

    # Matching

    def _update_devices(self, may_reposition: bool) -> None:
        matched = self._best_match(self._with_memory_errors(self._scan), may_reposition)
        old_faults = {position: device.fault for position, device in enumerate(self.devices)}
        for position, device in enumerate(matched.devices):
            if device.fault != old_faults.get(position, ""):
                state = f"withdrawn: {device.fault}" if device.fault else "well again"
                log.warning("%s %d is %s", device.name, device.index, state)
        self.devices = matched.devices
        if matched.known != self._known:
            self._known = matched.known
            self._save(_KNOWN_DEVICES_FILE, self._known)

    def _best_match(self, scan: DeviceScan, may_reposition: bool) -> MatchedDevices:
        def match(known: KnownDevices) -> MatchedDevices:
            return hardware.match_devices(self._node, known, self._config)

        as_they_were = match(history.merge_scan(self._known, scan))
        if not (may_reposition and self._known and self._node_is_idle()):
            return as_they_were
        # GPUs may have been replaced or sliced anew, or slurmd may have been given others.
        without_vanished = match(history.present_devices(self._known, scan))
        if without_vanished.fault_count == 0:
            return without_vanished
        afresh = match(history.merge_scan({}, scan))
        return min(as_they_were, without_vanished, afresh, key=lambda matched: matched.fault_count)

    def _node_is_idle(self) -> bool:
        return not any(map(parse_step_directory_name, os.listdir(self._spool)))

    def _with_memory_errors(self, scan: DeviceScan) -> DeviceScan:
        saved = self._load(_MEMORY_ERRORS_FILE, MemoryErrors) or MemoryErrors()
        boot_id, _, _ = host_id().partition("/")
        errors = saved.updated_from(scan, boot_id)
        if errors != saved:
            self._save(_MEMORY_ERRORS_FILE, errors)
        return errors.applied_to(scan, self._spool / _MEMORY_ERRORS_FILE)

    def _load(self, name: str, saved_type: type[_Saved]) -> _Saved | None:
        try:
            return msgspec.json.decode((self._spool / name).read_bytes(), type=saved_type)
        except (OSError, msgspec.DecodeError):
            return None

    def _save(self, name: str, value: object) -> None:
        try:
            temporary = self._spool / f"{name}.new"
            temporary.write_bytes(msgspec.json.encode(value))
            temporary.replace(self._spool / name)
        except OSError as error:
            log.error("cannot write %s in %s: %s", name, self._spool, error.strerror)
