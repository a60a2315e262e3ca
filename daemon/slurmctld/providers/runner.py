"""Carries out the core's requests to providers and power saving's programs, each in a thread."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial

from batchyard.client.transport.loop import EventLoop
from batchyard.conf.records import Config
from batchyard.daemon.common import programs
from batchyard.daemon.common.process import log
from batchyard.daemon.common.threads import ThreadPool
from batchyard.daemon.slurmctld.providers.base import NodeProvider
from batchyard.daemon.slurmctld.providers.command import CommandProvider
from batchyard.daemon.slurmctld.providers.local import LocalProvider
from batchyard.daemon.slurmctld.providers.slurm import SlurmProvider
from batchyard.sched.model.elastic import ProviderAction, ProviderRequest, ProviderResponse, RunProgram

_PROVIDERS: dict[str, type[NodeProvider]] = {"local": LocalProvider, "command": CommandProvider, "slurm": SlurmProvider}
_MAX_THREADS = 64


class ProviderRunner:
    """`on_response` gets exactly one response for each request, since the core waits for it."""

    def __init__(self, loop: EventLoop, on_response: Callable[[ProviderResponse], object]) -> None:
        self._on_response = on_response
        self._threads = ThreadPool(loop, _MAX_THREADS)
        # A core that was reloaded after a fault does not know what is under way, and may ask again. So the requests
        # for one node run one at a time, and so do the listings of one type.
        self._node_locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._type_locks: dict[str, threading.Lock] = defaultdict(threading.Lock)

    def run(self, request: ProviderRequest, config: Config) -> None:
        lock = self._node_locks[request.node.name] if request.node else self._type_locks[request.type_name]
        self._threads.run(partial(_call_provider, config, request, lock), partial(self._on_done, request))

    def _on_done(self, request: ProviderRequest, outcome: Future[Sequence[str]]) -> None:
        try:
            response = ProviderResponse(request, tuple(outcome.result()))
        except programs.ProgramError as error:
            response = ProviderResponse(request, failure=str(error))
        except Exception as error:
            log.exception("a provider has failed")
            response = ProviderResponse(request, failure=repr(error))
        self._on_response(response)


def _call_provider(config: Config, request: ProviderRequest, lock: threading.Lock) -> Sequence[str]:
    """Runs in a thread. Returns the names that were listed, or the id of what was launched."""
    provider = _PROVIDERS[request.launch_template.provider](config, request)
    with lock:
        if not request.node:
            return provider.list_nodes()
        if request.action is ProviderAction.LAUNCH:
            instance_id = provider.launch(request.node)
            return [instance_id] if instance_id else []
        provider.terminate(request.node)
        return []


def start_program(effect: RunProgram, config: Config) -> None:
    """The core does not wait for the program."""
    files = {"SLURM_RESUME_FILE": effect.resume_file} if effect.resume_file else {}
    programs.run_in_background(effect.argv, programs.cluster_variables(config.path), effect.timeout, files)
