"""Carries out the core's errands and programs, each in a thread, once the reason for it is on disk."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

from batchyard.conf.records import Config
from batchyard.daemon.common import programs
from batchyard.daemon.common.process import log
from batchyard.daemon.common.threads import ThreadPool
from batchyard.daemon.slurmctld.elastic.provider import Provider
from batchyard.daemon.slurmctld.service import Service
from batchyard.sched.model.elastic import ProviderAction, ProviderRequest, ProviderResponse, RunProgram
from batchyard.sched.model.events import Effect

if TYPE_CHECKING:
    from batchyard.daemon.slurmctld.shell import Controller

_PROVIDERS = {"local": "Local", "command": "Command", "slurm": "Outer"}  # each in the module of its name
_AT_ONCE = 64


class Elastic(Service):
    def __init__(self, controller: "Controller") -> None:
        super().__init__(controller)
        self._threads = ThreadPool(controller.loop, _AT_ONCE)
        # A core that was made again after a fault does not know what is under way, so a node's errands take turns.
        self._turns: dict[str, threading.Lock] = defaultdict(threading.Lock)

    def carry_out(self, effect: Effect) -> None:
        config = self.controller.config
        if isinstance(effect, RunProgram):
            _start(effect, config)
        elif isinstance(effect, ProviderRequest):
            turn = self._turns[effect.node.name if effect.node else f"{effect.type} "]
            self._threads.run(partial(_perform, config, effect, turn), partial(self._ended, effect))

    def _ended(self, errand: ProviderRequest, outcome: Future[Sequence[str]]) -> None:
        try:
            result = ProviderResponse(errand, tuple(outcome.result()))
        except programs.ProgramError as error:
            result = ProviderResponse(errand, failure=str(error))
        except Exception as error:  # the core must hear of every errand's end
            log.exception("a provider has failed")
            result = ProviderResponse(errand, failure=repr(error))
        self.controller.handle(result)


def _perform(config: Config, errand: ProviderRequest, turn: threading.Lock) -> Sequence[str]:
    name = _PROVIDERS[errand.recipe.provider]
    provider: Provider = getattr(import_module(f"{__package__}.{name.lower()}"), name)(config, errand)
    with turn:
        if not errand.node:
            return provider.list()
        if errand.verb is ProviderAction.LAUNCH:
            return [found] if (found := provider.launch(errand.node)) else []
        provider.terminate(errand.node)
        return []


def _start(effect: RunProgram, config: Config) -> None:
    files = {"SLURM_RESUME_FILE": effect.resume_file} if effect.resume_file else {}
    programs.run_in_background(effect.words, programs.cluster_variables(config.path), effect.timeout, files)
