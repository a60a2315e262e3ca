"""What is stored and sent keeps its tags, field names, types and defaults, whatever the classes are called.

Defaults are part of a format, since a field that has its default is left out. Each file in formats/ describes one
format. After a deliberate change, run this module with BATCHYARD_WRITE_FORMATS=1 and read the difference. Adding a
field with a default is safe. Any other change needs a migration if it is stored, and a new protocol number if sent.
"""

import os
from enum import Enum
from pathlib import Path

import msgspec
import pytest
from msgspec import inspect

from batchyard.client.transport import broadcast_messages, pmix_messages, step_io
from batchyard.client.transport.local_rpc import RpcRequest, RpcResponse
from batchyard.client.transport.program import Program
from batchyard.daemon.common import link
from batchyard.daemon.slurmstepd.context import NodeContext
from batchyard.sched.model.calls import AnyCall
from batchyard.sched.model.events import AnyEntry
from batchyard.sched.model.job import Job
from batchyard.sched.model.node import NodeStatus
from batchyard.sched.model.node_commands import AnyStepCommand
from batchyard.sched.model.node_reports import StepEnded, StepUsageSampled
from batchyard.sched.model.step import Step, StepResult
from batchyard.sched.model.telemetry import GpuReadings

GOLDEN = Path(__file__).parent / "formats"

# A record that several formats contain is described in the first of them.
FORMATS = {
    "store": {"job": Job, "step": Step, "node": NodeStatus, "entry": AnyEntry, "program": Program},
    "spool": {
        "context": NodeContext,
        "result": StepResult,
        "command": AnyStepCommand | GpuReadings,
        "report": StepUsageSampled | StepEnded,
    },
    "stdio": {
        "from_srun": step_io.FromSrun,
        "to_srun": step_io.ToSrun,
        "from_pmix_server": pmix_messages.FromPmixServer,
        "to_pmix_server": pmix_messages.ToPmixServer,
        "from_receiver": broadcast_messages.FromReceiver,
        "to_receiver": broadcast_messages.ToReceiver,
    },
    "rpc": {"request": RpcRequest, "call": AnyCall, "response": RpcResponse},
    "link": {"envelope": link.Envelope, "to_node": link.ToNode, "to_controller": link.ToController},
}


class FormatDescriber:
    """Lists types by their encoded shape alone. A record is known by its tag, or by the path where it first appears."""

    def __init__(self):
        self.names = {}
        self.undescribed = []

    def describe(self, roots):
        lines = []
        for name, root in roots.items():
            lines.append(f"{name}: {self.shape(inspect.type_info(root), name)}")
            while self.undescribed:
                lines += self.record_lines(self.undescribed.pop(0))
            lines.append("")
        return "\n".join(lines)

    def record_lines(self, record):
        name = self.names[record.cls]
        fields = record.fields if record.array_like else sorted(record.fields, key=lambda field: field.encode_name)
        lines = [f"  {name}, as {'an array' if record.array_like else 'a map'}"]
        for field in fields:
            shape = self.shape(field.type, f"{name}.{field.encode_name}")
            lines.append(f"    {field.encode_name}: {shape}{default_text(field)}")
        return lines

    def shape(self, info, path):
        match info:
            case inspect.StructType():
                if info.cls not in self.names:
                    self.names[info.cls] = path if info.tag is None else f"<{info.tag}>"
                    self.undescribed.append(info)
                return self.names[info.cls]
            case inspect.Metadata():
                return self.shape(info.type, path)
            case inspect.UnionType():
                members = sorted(info.types, key=lambda member: getattr(member, "tag", None) or "")
                return " | ".join(sorted(self.shape(member, path) for member in members))
            case inspect.CollectionType():
                return f"[{self.shape(info.item_type, path)}...]"
            case inspect.TupleType():
                return f"[{', '.join(self.shape(item, path) for item in info.item_types)}]"
            case inspect.NamedTupleType():
                return f"[{', '.join(self.shape(field.type, path) for field in info.fields)}]"
            case inspect.DictType():
                return f"{{{self.shape(info.key_type, path)}: {self.shape(info.value_type, path)}}}"
            case inspect.EnumType():
                return " | ".join(sorted(repr(member.value) for member in info.cls))
            case inspect.LiteralType():
                return " | ".join(sorted(map(repr, info.values)))
            case inspect.CustomType():
                return "bitmap"
        return type(info).__name__.removesuffix("Type").lower()


def default_text(field):
    if field.required:
        return ""
    default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
    if isinstance(default, Enum):
        default = default.value
    return f" = {msgspec.json.encode(default, enc_hook=int, order='sorted').decode()}"


@pytest.fixture(scope="module")
def descriptions():
    describer = FormatDescriber()
    return {name: describer.describe(roots) for name, roots in FORMATS.items()}


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_is_as_recorded(descriptions, name):
    golden = GOLDEN / f"{name}.txt"
    if os.environ.get("BATCHYARD_WRITE_FORMATS"):
        golden.write_text(descriptions[name])
    assert descriptions[name] == golden.read_text()
