"""What it takes to give a node type its machines."""

import os
import re
from abc import ABC, abstractmethod

from batchyard.conf.location import installed_command
from batchyard.conf.records import Config, NodeConf
from batchyard.sched.model.elastic import ProviderRequest

_OF_A_CLUSTER = re.compile(r"SLURM|BATCHYARD_(CONF|STEP)$|S(ACCT|ALLOC|BATCH|CANCEL|CONTROL|INFO|QUEUE|RUN)_")


class Provider(ABC):
    """It is made for one errand, runs in a thread, and raises ProgramError."""

    def __init__(self, config: Config, errand: ProviderRequest) -> None:
        self.config, self.type, self.recipe, self.timeout = config, errand.type, errand.recipe, errand.timeout

    @abstractmethod
    def launch(self, node: NodeConf) -> str:
        """Has its slurmd started, now or soon. Returns the machine's id, if it has one."""

    @abstractmethod
    def list(self) -> list[str]:
        """The names of the type's nodes that exist or are on their way."""

    @abstractmethod
    def terminate(self, node: NodeConf) -> None:
        """Returns once it is gone, also if it never was there."""

    def slurmd(self, node: NodeConf) -> tuple[str, ...]:
        return installed_command("slurmd"), "-f", self.config.path, "-N", node.name

    def preparation(self) -> str:
        """Lines of shell. They run in the shell that becomes slurmd, and any that fails ends it."""
        steps = filter(None, (self.recipe.init_commands, self.recipe.setup_commands))
        return "".join(f"{{ {commands}\n}} || exit\n" for commands in steps)

    def environment(self) -> dict[str, str]:
        """The controller's, without what would point a command at any cluster or job."""
        return {name: value for name, value in os.environ.items() if not _OF_A_CLUSTER.match(name)}
