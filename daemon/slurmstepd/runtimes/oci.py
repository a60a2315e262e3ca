"""Runs an OCI bundle with the commands of oci.conf.

The commands get a copy of the bundle's config.json, which runs FIRST_COMMAND. The copy asks only for a user and a mount
namespace, since tasks enter only those. It takes /dev and /proc from the node, which have the step's devices and pids.
"""

import contextlib
import json
import os
import re
import shlex
import tempfile
from pathlib import Path
from typing import Any

from batchyard.conf.records import OciConf
from batchyard.daemon.slurmstepd import linux
from batchyard.daemon.slurmstepd.runtimes.engine import (
    FIRST_COMMAND,
    ContainerEngine,
    EngineCommands,
    StartedContainer,
    environment_of,
    has_hybrid_cgroups,
    hide_hybrid_cgroups,
)
from batchyard.daemon.slurmstepd.runtimes.shim_messages import ShimRequest
from batchyard.daemon.slurmstepd.runtimes.storage import remove_tree
from batchyard.sched.model import environment

_CONFIG_FILE = "config.json"
_NODE_DIRECTORIES = ("/dev", "/proc", "/sys")
_ENVIRONMENT_SEPARATORS = {"null": "\0", "true": "\0", "newline": "\n"}  # by the value of CreateEnvFile
_STOP_TIMEOUT = 10  # seconds for each of RunTimeKill and RunTimeDelete


class OciRuntime(ContainerEngine):
    def __init__(self, request: ShimRequest, conf: OciConf, commands: EngineCommands) -> None:
        self._request = request
        self._conf = conf
        self._commands = commands
        self._bundle = os.fsdecode(request.container.bundle)
        self._job_environment = environment.without_matching(environment.unpack(request.environment), conf.env_exclude)
        commands.environment = environment.without_matching(commands.environment, conf.runtime_env_exclude)
        if has_hybrid_cgroups():
            commands.before_exec = _without_hybrid_cgroups
        self._generated: Path | None = None  # the directory of the files that the commands get
        self._is_launched = False
        self._replacements = {  # by the letter that follows a % in a pattern
            "b": self._bundle,
            "e": "",
            "j": str(request.step.job),
            "m": str(commands.scratch),
            "n": request.node,
            "p": "",
            "r": self._bundle,
            "s": str(environment.numeric_step_id(request.step.step)),
            "t": str(request.first_task),
            "u": request.user.name,
            "U": str(request.user.uid),
            "Z": os.fsdecode(request.work_dir),
        }

    def start(self) -> StartedContainer:
        conf = self._conf
        directory = self._make_directory()
        self._write_environment_file(directory)
        if conf.ignore_config_json:
            pid = self._launch()
            return StartedContainer(pid, environment_of(pid), b"", os.getuid(), os.getgid())

        path = os.path.join(self._bundle, _CONFIG_FILE)
        try:
            config = json.loads(Path(path).read_bytes())
            process = config["process"]
            user = process.get("user", {})
            uid = int(user.get("uid", 0))
            gid = int(user.get("gid", 0))
            work_dir = os.fsencode(process.get("cwd", "/"))
            self._adapt_config(config)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise OSError(f"{path} is not the configuration of an OCI bundle: {error!r}") from None
        (directory / _CONFIG_FILE).write_text(json.dumps(config))
        self._replacements |= {"b": str(directory), "r": config["root"]["path"]}
        pid = self._launch()
        return StartedContainer(pid, environment_of(pid), work_dir, uid, gid)

    def stop(self) -> None:
        for pattern in (self._conf.kill, self._conf.delete):
            if pattern and self._is_launched:
                with contextlib.suppress(OSError):  # the container may have gone already
                    self._commands.run(self._command(pattern), _STOP_TIMEOUT)
        if self._generated:
            remove_tree(self._generated)
            if self._conf.container_path:
                with contextlib.suppress(OSError):  # it may be shared with other steps
                    self._generated.parent.rmdir()

    def _launch(self) -> int:
        conf = self._conf
        process = self._commands.launch(self._command(conf.run or conf.create))
        self._is_launched = True
        self._replacements["p"] = str(process.pid)
        if conf.create:
            self._commands.wait_for_exit()
            self._commands.run(self._command(conf.start))
        pid = self._commands.wait_for_first_process()
        if conf.create:  # the process that was forked has gone, and its pid may be another's
            self._replacements["p"] = str(pid)
        return pid

    def _command(self, pattern: str) -> list[str]:
        """Each replacement is one word to the shell, whatever a user has put into it."""
        words = {letter: shlex.quote(value) for letter, value in self._replacements.items()}
        return ["/bin/sh", "-c", _expand(pattern, words | {"@": shlex.join(FIRST_COMMAND)})]

    def _make_directory(self) -> Path:
        if self._conf.container_path:
            self._replacements["m"] = _expand(self._conf.container_path, self._replacements)
            os.makedirs(self._replacements["m"], 0o700, exist_ok=True)
        self._generated = Path(tempfile.mkdtemp(dir=self._replacements["m"]))
        return self._generated

    def _write_environment_file(self, directory: Path) -> None:
        separator = _ENVIRONMENT_SEPARATORS.get(self._conf.create_env_file)
        if not separator:
            return
        entries = [f"{name}={value}" for name, value in self._job_environment.items()]
        path = directory / "environment"
        path.write_bytes(os.fsencode("".join(entry + separator for entry in entries if separator not in entry)))
        self._replacements["e"] = str(path)

    def _adapt_config(self, config: dict[str, Any]) -> None:
        config["root"]["path"] = os.path.join(self._bundle, config["root"]["path"])
        config["process"] |= {"args": FIRST_COMMAND, "terminal": False, "cwd": "/", "user": {"uid": 0, "gid": 0}}
        config["process"].pop("rlimits", None)  # the tasks have the job's
        config.pop("hostname", None)
        for hook in self._conf.disabled_hooks:
            config.get("hooks", {}).pop(hook, None)

        config["linux"] = {
            "namespaces": [{"type": "user"}, {"type": "mount"}],
            "uidMappings": [{"containerID": 0, "hostID": os.getuid(), "size": 1}],
            "gidMappings": [{"containerID": 0, "hostID": os.getgid(), "size": 1}],
            "maskedPaths": config.get("linux", {}).get("maskedPaths", []),
            "readonlyPaths": config.get("linux", {}).get("readonlyPaths", []),
        }

        mounts = [_bind_mount(directory, directory) for directory in _NODE_DIRECTORIES]
        for mount in config.get("mounts", []):
            if any(Path(mount["destination"]).is_relative_to(directory) for directory in _NODE_DIRECTORIES):
                continue
            if {"bind", "rbind"}.intersection([mount.get("type"), *mount.get("options", [])]):
                mount["source"] = os.path.join(self._bundle, mount["source"])
            mounts.append(mount)
        if self._conf.mount_spool_dir:
            mounts.append(_bind_mount(self._replacements["m"], _expand(self._conf.mount_spool_dir, self._replacements)))
        config["mounts"] = mounts


def _without_hybrid_cgroups() -> None:
    linux.unshare_mounts()
    hide_hybrid_cgroups()


def _bind_mount(source: str, target: str) -> dict[str, Any]:
    return {"destination": target, "type": "bind", "source": source, "options": ["rbind"]}


def _expand(pattern: str, replacements: dict[str, str]) -> str:
    """An unknown letter is left as it is."""
    replacements = replacements | {"%": "%"}
    return re.sub("%(.)", lambda match: replacements.get(match[1], match[0]), pattern)
