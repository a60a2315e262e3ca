"""What it takes to give a node type its machines."""

import os
import re
from abc import ABC, abstractmethod

from batchyard.conf.location import installed_command
from batchyard.conf.records import Config, NodeConf
from batchyard.sched.model.elastic import ProviderRequest

_CLUSTER_VARIABLE = re.compile(r"SLURM|BATCHYARD_(CONF|STEP)$|S(ACCT|ALLOC|BATCH|CANCEL|CONTROL|INFO|QUEUE|RUN)_")


class NodeProvider(ABC):
    """A provider is made for one request. Its methods run in a thread, and raise ProgramError."""

    def __init__(self, config: Config, request: ProviderRequest) -> None:
        self.config = config
        self.node_type = request.type_name
        self.template = request.launch_template
        self.timeout = request.timeout

    @abstractmethod
    def launch(self, node: NodeConf) -> str:
        """Have the node's slurmd started, now or soon. Returns the machine's id, or "" if it has none."""

    @abstractmethod
    def list_nodes(self) -> list[str]:
        """The names of the type's nodes that exist or are on their way."""

    @abstractmethod
    def terminate(self, node: NodeConf) -> None:
        """Returns once the node is gone, also if it never was there."""

    def slurmd_argv(self, node: NodeConf) -> tuple[str, ...]:
        return installed_command("slurmd"), "-f", self.config.path, "-N", node.name

    def setup_script(self) -> str:
        """Lines for the shell that becomes slurmd. Any command that fails ends that shell."""
        sections = (self.template.init_commands, self.template.setup_commands)
        return "".join(f"{{ {commands}\n}} || exit\n" for commands in sections if commands)

    def environment(self) -> dict[str, str]:
        """The controller's environment, without what would point a command at any cluster or job."""
        return {name: value for name, value in os.environ.items() if not _CLUSTER_VARIABLE.match(name)}
