"""Binds a task's memory to NUMA nodes, as --mem-bind says.

The policy is chosen and set in the task's own process, once that has its cgroups and its CPUs, since "local" means the
NUMA nodes of the CPUs that it may then run on. The kernel keeps the policy across the exec.
"""

import glob
import os
from typing import NamedTuple

from batchyard.conf.values import memory_binding
from batchyard.conf.values.memory_binding import MemoryBinding
from batchyard.daemon.slurmstepd import linux
from batchyard.sched.model.bitmaps import set_bits
from batchyard.sched.model.environment import Variables

NUMA_DIRECTORY = "/sys/devices/system/node"
_LABELS = {
    memory_binding.NONE: "NONE",
    memory_binding.LOCAL: "LOC",
    memory_binding.RANK: "RANK",
    memory_binding.MAP: "MAP",
    memory_binding.MASK: "MASK",
}


class TaskMemoryBinding(NamedTuple):
    binding: MemoryBinding
    node: str
    rank: int
    local_id: int


def with_binding_variables(environment: Variables, binding: MemoryBinding) -> Variables:
    variables = environment | {
        "SLURM_MEM_BIND": memory_binding.format_memory_binding(binding),
        "SLURM_MEM_BIND_LIST": binding.list_text,
        "SLURM_MEM_BIND_TYPE": binding.type_text,
        "SLURM_MEM_BIND_VERBOSE": binding.verbosity,
    }
    if binding.prefer:
        variables["SLURM_MEM_BIND_PREFER"] = "prefer"
    else:  # an enclosing step may have set it
        variables.pop("SLURM_MEM_BIND_PREFER", None)
    return variables


def bind_memory(task: TaskMemoryBinding) -> None:
    """Set this process's policy. Raises OSError."""
    binding = task.binding
    numa_nodes = choose_numa_nodes(binding, task.local_id, os.sched_getaffinity(0))
    mask = sum(1 << numa_node for numa_node in numa_nodes)
    if numa_nodes:
        linux.set_memory_policy(linux.MPOL_PREFERRED if binding.prefer else linux.MPOL_BIND, mask)
    if binding.verbose:
        who = f"{task.node}, task {task.rank:2} {task.local_id:2} [{os.getpid()}]"
        outcome = f"mask {mask:#x} set" if numa_nodes else "not bound"
        os.write(2, f"mem-bind={_LABELS[binding.type]} - {who}: {outcome}\n".encode())


def choose_numa_nodes(binding: MemoryBinding, local_id: int, cpus: set[int]) -> list[int]:
    """None at all leaves the task unbound. Raises OSError if the binding names a NUMA node that is not there."""
    present = sorted(int(name.removeprefix("node")) for name in glob.glob("node[0-9]*", root_dir=NUMA_DIRECTORY))
    if binding.type == memory_binding.NONE or not present:  # a kernel without NUMA has only one kind of memory
        return []
    if binding.type == memory_binding.LOCAL:
        return [each for each in present if any(_has_cpu(each, cpu) for cpu in cpus)]
    if binding.type == memory_binding.RANK:
        return [present[local_id % len(present)]]
    value = binding.values[local_id % len(binding.values)]
    named = [value] if binding.type == memory_binding.MAP else list(set_bits(value))
    if missing := set(named).difference(present):
        raise OSError(f"NUMA node {min(missing)} does not exist, so --mem-bind cannot bind local task {local_id} to it")
    return named


def _has_cpu(numa_node: int, cpu: int) -> bool:
    return os.path.exists(f"{NUMA_DIRECTORY}/node{numa_node}/cpu{cpu}")
