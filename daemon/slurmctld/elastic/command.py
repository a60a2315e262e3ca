"""Nodes that the administrator's program provides. It is told what to do in its argument, and the rest in variables."""

import shlex

from batchyard.conf.records import NodeConf, node_name_prefix
from batchyard.conf.values.labels import format_labels
from batchyard.daemon.common import programs
from batchyard.daemon.slurmctld.elastic.provider import Provider


class Command(Provider):
    def launch(self, node: NodeConf) -> str:
        lines = self._run("launch", self._describe(node)).strip().splitlines()
        return lines[-1].strip()[:200] if lines else ""

    def list(self) -> list[str]:
        return self._run("list", {}).split()

    def terminate(self, node: NodeConf) -> None:
        self._run("terminate", self._describe(node))

    def _describe(self, node: NodeConf) -> dict[str, object]:
        hardware = node.hardware
        return {
            "NODE_NAME": node.name,
            "CPUS": hardware.cpus,
            "MEMORY": hardware.memory,
            "GPUS": sum(device.name == "gpu" for device in hardware.devices),
            "GRES": node.gres,
            "FEATURES": ",".join(hardware.features),
            "LABELS": format_labels(node.labels),
            "SLURMD": shlex.join(self.slurmd(node)),
        }

    def _run(self, verb: str, facts: dict[str, object]) -> str:
        recipe = self.recipe
        facts |= {
            "CLUSTER": self.config.settings.cluster_name,
            "NODE_TYPE": self.type,
            "NODE_PREFIX": node_name_prefix(self.type),
            "INIT_COMMANDS": recipe.init_commands,
            "SETUP_COMMANDS": recipe.setup_commands,
            "IMAGE": recipe.image,
            "RUN_OPTIONS": recipe.run_options,
            "PROVIDER_OPTIONS": recipe.options,
        }
        variables = {f"BATCHYARD_{name}": str(value) for name, value in facts.items()}
        environment = self.environment() | programs.cluster_variables(self.config.path) | variables
        return programs.run((recipe.program, verb), environment, self.timeout)
