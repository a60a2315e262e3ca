"""Nodes that the administrator's program provides. It is told what to do in its argument, and the rest in variables."""

import shlex

from batchyard.conf.records import NodeConf, node_name_prefix
from batchyard.conf.values.labels import format_labels
from batchyard.daemon.common import programs
from batchyard.daemon.slurmctld.providers.base import NodeProvider

_MAX_ID_LENGTH = 200


class CommandProvider(NodeProvider):
    def launch(self, node: NodeConf) -> str:
        """The last line that the program prints is the machine's id."""
        lines = self._run("launch", self._node_variables(node)).strip().splitlines()
        return lines[-1].strip()[:_MAX_ID_LENGTH] if lines else ""

    def list_nodes(self) -> list[str]:
        return self._run("list", {}).split()

    def terminate(self, node: NodeConf) -> None:
        self._run("terminate", self._node_variables(node))

    def _node_variables(self, node: NodeConf) -> dict[str, object]:
        hardware = node.hardware
        return {
            "NODE_NAME": node.name,
            "CPUS": hardware.cpus,
            "MEMORY": hardware.memory,
            "GPUS": sum(1 for device in hardware.devices if device.name == "gpu"),
            "GRES": node.gres,
            "FEATURES": ",".join(hardware.features),
            "LABELS": format_labels(node.labels),
            "SLURMD": shlex.join(self.slurmd_argv(node)),
        }

    def _run(self, action: str, values: dict[str, object]) -> str:
        template = self.template
        values |= {
            "CLUSTER": self.config.settings.cluster_name,
            "NODE_TYPE": self.node_type,
            "NODE_PREFIX": node_name_prefix(self.node_type),
            "INIT_COMMANDS": template.init_commands,
            "SETUP_COMMANDS": template.setup_commands,
            "IMAGE": template.image,
            "RUN_OPTIONS": template.run_options,
            "PROVIDER_OPTIONS": template.options,
        }
        variables = {f"BATCHYARD_{name}": str(value) for name, value in values.items()}
        environment = self.environment() | programs.cluster_variables(self.config.path) | variables
        return programs.run((template.program, action), environment, self.timeout)
