"""Where the components of a heterogeneous step run: in which components of a job, or on which nodes of a single job."""

from batchyard.client.errors import Failure
from batchyard.client.options import CommandLine
from batchyard.client.submit.parsers import RecordFields
from batchyard.sched.model.job import Job

_NODE_CHOICES = ("min_nodes", "nodelist")


def assign_het_groups(command_lines: list[CommandLine], het_size: int, default: int) -> dict[int, CommandLine]:
    """The command line for each component of the job that gets one, by offset and in order.

    A command line without --het-group takes the next free component. A lone one takes the `default`.
    """
    assigned: dict[int, CommandLine] = {}
    next_offset = default if len(command_lines) == 1 else 0
    for line in command_lines:
        while next_offset in assigned:
            next_offset += 1
        for het_offset in line.values.get("het-group", [next_offset]):
            if het_offset in assigned:
                raise Failure("Duplicate het groups in single srun not supported", level="fatal")
            assigned[het_offset] = line
    if max(assigned) >= het_size:
        raise Failure(
            f"Attempt to run a job step with het group value of {max(assigned)},"
            f" but the job allocation has maximum value of {het_size - 1}"
        )
    return dict(sorted(assigned.items()))


def refuse_het_groups(command_lines: list[CommandLine]) -> None:
    """For an srun that is not inside a heterogeneous job."""
    if any("het-group" in line.values for line in command_lines):
        raise Failure("--het-group expected to be used within an HetJob allocation")


def on_own_nodes(fields: RecordFields, explicit: RecordFields) -> RecordFields:
    """The fields of a component within a single job. It takes as few nodes as it can, to leave some to the others."""
    if "ntasks" not in explicit:  # the job's count is that of all the components
        fields = {name: value for name, value in fields.items() if name != "ntasks"}
    if any(name in explicit for name in _NODE_CHOICES):
        return fields
    if "ntasks" in explicit:
        return {"pack": True} | fields
    return fields | {"min_nodes": 1, "max_nodes": 1}


def check_room_for_components(fields_by_component: list[RecordFields], job: Job) -> None:
    """Within a single job, no two components may share a node."""
    taken_count = 0
    named: set[str] = set()
    for fields in fields_by_component:
        nodelist = set(fields.get("nodelist", ()))
        if common := nodelist & named:
            raise Failure(f"the node list of a component overlaps with excluded {min(common)}, which another has")
        named |= nodelist
        count = max(1, fields.get("min_nodes", 0), len(nodelist))
        if taken_count + count > len(job.placement):
            raise Failure(
                f"Allocation failure of {count} nodes: job {job.id} has {len(job.placement)},"
                f" and the earlier components of the step take {taken_count}"
            )
        taken_count += count
