"""client/views as a library: all that it knows of the viewer, the time and the display comes from its ViewContext."""

import ast
import json
import os
import time
from pathlib import Path

import pytest
from unit.cli.query.records import NOW, node, started

from batchyard.client import views
from batchyard.client.views.accounting_row import AccountingRow
from batchyard.client.views.context import DisplayOptions, ViewContext, Viewer
from batchyard.client.views.data_parser import DataParserFormat
from batchyard.client.views.data_parser.accounting import dump_job_history
from batchyard.client.views.data_parser.document import encode_document
from batchyard.client.views.data_parser.jobs import dump_jobs, dump_steps
from batchyard.client.views.data_parser.nodes import dump_node_groups
from batchyard.client.views.fields.accounting import SACCT_FIELDS
from batchyard.client.views.fields.job import JOB_FIELDS, STEP_FIELDS
from batchyard.client.views.fields.node import NODE_GROUP_FIELDS
from batchyard.client.views.job_view import JobView, StepView
from batchyard.client.views.node_view import NodeGroup, NodeView
from batchyard.client.views.resources import SizeFormat
from batchyard.conf.records import PartitionConf
from batchyard.sched.model.bitmaps import Bits
from batchyard.sched.model.resources import GresAllocation, NodeAllocation, Resources
from batchyard.sched.model.tres import placement_tres, to_accounting_tres

ROOT = Viewer(0, 0)
OTHER_USER = Viewer(54321, 54321)
# Through these, a module could learn about the process that it runs in, or write to its streams.
PROCESS_MODULES = {"os", "sys", "time", "datetime", "getpass", "locale", "shutil"}
PROCESS_NAMES = {"print", "input", "open", "format_time", "RpcClient", "short_hostname"}


def test_no_module_names_anything_of_the_process():
    paths = list(Path(views.__file__).parent.rglob("*.py"))
    assert len(paths) > 10
    for path in paths:
        used = set()
        for item in ast.walk(ast.parse(path.read_text())):
            if isinstance(item, ast.Import):
                used.update(alias.name.partition(".")[0] for alias in item.names)
            elif isinstance(item, ast.ImportFrom):
                used.update([item.module.partition(".")[0], *(alias.name for alias in item.names)])
            elif isinstance(item, ast.Call) and isinstance(item.func, ast.Name):
                used.add(item.func.id)
        assert not used & (PROCESS_MODULES | PROCESS_NAMES), path


def show_everything(controller, context):
    """The text of every field, and the JSON, of the controller's first job, step and node."""
    job = JobView.of(controller.job_records[0], context)
    step = StepView(controller.steps[0], job)
    group = NodeGroup(controller.partitions[0], [NodeView(controller.nodes[0], context)])
    rows = [AccountingRow(job, None, [step.step]), AccountingRow(job, step, [step.step])]
    tables = {
        "squeue": (JOB_FIELDS, job),
        "steps": (STEP_FIELDS, step),
        "sinfo": (NODE_GROUP_FIELDS, group),
        "sacct": (SACCT_FIELDS, rows[1]),
    }
    texts = {name: {field.name: field.text(row) for field in table} for name, (table, row) in tables.items()}
    body = dump_jobs([job], context) | dump_steps([step], context) | dump_node_groups([group], context)
    body["history"] = dump_job_history(rows)
    document = encode_document(
        body, viewer=context.viewer, cluster_name="yard", command=[], form=DataParserFormat(), compact=True
    )
    return texts, json.loads(document)


def test_all_output_follows_the_context_and_nothing_else(busy_cluster, monkeypatch, capsys):
    busy_cluster.nodes = [node("n1", "DOWN", reason="fan")]
    display = DisplayOptions(SizeFormat(fixed_unit="K"), time_format="at %s", expand_patterns=True)
    context = ViewContext(busy_cluster, OTHER_USER, NOW + 55, display)
    with monkeypatch.context() as patch:
        # What the views call in other packages must not ask either. Any use of these now raises.
        for name in ("environ", "environb", "getuid", "geteuid", "getgid", "getgroups", "getcwd"):
            patch.setattr(os, name, None)
        patch.setattr(time, "time", None)
        texts, document = show_everything(busy_cluster, context)
    assert texts["squeue"]["TimeUsed"] == "2:00"
    assert texts["squeue"]["StartTime"] == f"at {NOW - 65:.0f}"
    assert texts["squeue"]["MinMemory"] == "1048576K"
    assert texts["squeue"]["STDOUT"] == "/w/slurm-1.out"
    assert texts["steps"]["StartTime"] == texts["sacct"]["Start"] == f"at {NOW - 60:.0f}"
    assert texts["sinfo"]["TimeStamp"] == f"at {NOW:.0f}"
    assert document["meta"]["client"]["user"] == "54321"
    assert document["last_update"]["number"] == NOW + 55
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("viewer", "display", "hidden"),
    [
        (ROOT, DisplayOptions(), set()),
        (OTHER_USER, DisplayOptions(), {"secret", "closed"}),
        (Viewer(54321, 54321, supplementary_gids=(54322,)), DisplayOptions(), {"secret"}),
        (OTHER_USER, DisplayOptions(show_hidden=True), set()),
    ],
)
def test_each_viewer_has_their_own_hidden_partitions(cluster, viewer, display, hidden):
    cluster.partitions += [PartitionConf("secret", hidden=True), PartitionConf("closed", allow_groups=("54322",))]
    assert ViewContext(cluster, viewer, NOW, display).hidden_partitions == hidden


def test_shards_are_shown_as_their_own_tres_and_charged_as_part_of_a_gpu(cluster):
    shards = GresAllocation("shard", count=2, indexes=(0,), fractions=((0, 2, 8), (1, 0, 8)))
    placement = (NodeAllocation("n1", 1, Resources(Bits(1), 1024), (shards,)),)
    cluster.job_records = [started(1, placement=placement, billing=7.9)]
    assert cluster("sacct", "-nPo", "AllocTRES") == ["billing=7,cpu=1,gres/shard=2,mem=1G,node=1"]
    assert cluster("squeue", "-hO", "tres-alloc:") == ["cpu=1,mem=1G,node=1,billing=7,gres/shard=2"]
    assert to_accounting_tres(placement_tres(placement), placement)["gres/gpu"] == 0.25
