"""The tables of batchyard top, drawn without colour from made-up jobs and nodes."""

import io
import re
from decimal import Decimal
from types import SimpleNamespace

import pytest
from rich.cells import cell_len
from rich.console import Console

from batchyard.cli.batchyard.top.snapshot import ClusterSnapshot
from batchyard.cli.batchyard.top.views import VIEWS, fit_view, printed_view
from batchyard.client.views.context import DisplayOptions
from batchyard.conf.records import Device, Gres, Hardware, NodeConf
from batchyard.sched.model.bitmaps import Bits
from batchyard.sched.model.job import Exit, Identity, Job, JobSpec, JobState
from batchyard.sched.model.node import NodeFacts, NodeInfo, NodeStatus
from batchyard.sched.model.resources import GresAllocation, NodeAllocation, ResourceRequest, Resources
from batchyard.sched.model.telemetry import GpuUtilization

NOW = 1_000_000
CONTEXT = SimpleNamespace(cluster_name="lab", now=NOW, display=DisplayOptions())


def whole(*indexes):
    return GresAllocation("gpu", count=len(indexes), indexes=indexes)


def part(index, fraction):
    return GresAllocation("gpu", count=Decimal(fraction), indexes=(index,), fractions=((index, Decimal(fraction), 1),))


def node(name, *held, state=None, gpus=4, use=(), reason="", fault=""):
    devices = tuple(Device("gpu", index=n, memory=40 << 10, fault=fault * (n == 3)) for n in range(gpus))
    conf = NodeConf(name, name, name, hardware=Hardware(cpus=8, memory=1024, devices=devices))
    state = state or (("MIXED",) if held else ("IDLE",))
    return NodeInfo(conf, NodeStatus(reason=reason), NodeFacts(use=use), state, len(held), 0, held)


def running(id, user, name, *held, since=600, title="train"):
    placement = (NodeAllocation(name, 1, Resources(Bits(1)), held),)
    job = Job(id, JobSpec(name=title), Identity(1, 1, name=user), 1, state=JobState.RUNNING, placement=placement)
    job.start_time = NOW - since
    return job


def waiting(id, user, **fields):
    spec = JobSpec(name="sweep", request=ResourceRequest(gres_per_job=(Gres("gpu", count=2),)))
    return Job(id, spec, Identity(1, 1, name=user), NOW - 90, reason="Resources", **fields)


def rendered(renderable, width):
    console = Console(file=io.StringIO(), width=width, color_system=None)
    console.print(renderable)
    return console.file.getvalue().splitlines()


def lines(jobs, nodes, view="overview", user=None):
    return rendered(printed_view(ClusterSnapshot(CONTEXT, jobs, nodes, 60), view, 80, user), 80)


def squeezed(*arguments, **options):
    """With no bars, and one blank between words."""
    return [" ".join(re.sub(r"(?<=[%G\d]) +[■·]+(?= |$)", "", line).split()) for line in lines(*arguments, **options)]


def large():
    uses = [(GpuUtilization(0, 0 if n == 700 else 90, 1024, (NOW - 300) * (n == 700)),) for n in range(900)]
    nodes = [node(f"n{n}", whole(0), use=uses[n]) for n in range(900)] + [node(f"n{n}") for n in range(900, 1000)]
    jobs = [running(n + 1, f"u{n % 20}", f"n{n}", whole(0), title="訓練" * 30) for n in range(900)]
    return jobs + [waiting(n, "u1") for n in range(1000, 1100)], nodes


def test_each_gpu_has_its_holders_and_its_use():
    use = (GpuUtilization(0, 97, 30 << 10), GpuUtilization(1, 0, 512, NOW - 300), GpuUtilization(2, 0, 0, NOW - 300))
    held = whole(0), part(1, "0.5"), part(1, "0.25"), whole(2)
    jobs = [running(n + 1, f"u{n % 2}", "n1", each, since=10 if n == 3 else 600) for n, each in enumerate(held)]
    jobs.append(waiting(9, "u1", array_id=9, pending_tasks=((0, 4, 1),)))
    assert squeezed(jobs, [node("n1", *held, use=use, fault="it has vanished")])[:16] == [
        "lab 2.75/3 GPUs 4/8 CPUs 4 running, 5 waiting",
        "! 1 GPU held but idle 1 node: 1 in use",
        "",
        "NODE GPU USE MEMORY SHARE HOLDER",
        "n1 0 97% 30/40G all u0 1 train",
        "1 0% 0.5/40G 0.5 ! idle 5m u1 2 train",
        "0.25 ! idle 5m u0 3 train",
        "2 0% 0/40G all u1 4 train",  # its job has only just started
        "3 ? ?/40G withdrawn: it has vanished",
        "",
        "JOB USER NAME ST GPUS CPUS TIME REASON OR NODES",
        "9_[0-4] u1 sweep PD 2 1 1:30 Resources",
        "",
        "USER RUNNING WAITING CPUS GPUS IDLE WANTED PART",
        "u1 2 5 2 1.5 ! 0.5 10 50%",
        "u0 2 - 2 1.25 ! 0.25 - 42%",
    ]


def test_a_gpu_whose_job_is_hidden_is_not_free():
    assert squeezed([], [node("n1", whole(0), gpus=2)])[4:6] == ["n1 0 all (private)", "1 free"]


def test_a_silent_node_shows_no_stale_use():
    silent = node("n1", whole(0), state=("MIXED", "NOT_RESPONDING"), use=(GpuUtilization(0, 0, 0, 1),))
    shown = squeezed([running(1, "u0", "n1", whole(0))], [silent])
    assert shown[4] == "n1 0 all u0 1 train not responding"


def test_nodes_that_are_powered_down_take_one_line_and_are_no_capacity():
    nodes = [node(f"c{n}", state=("IDLE", "CLOUD", "POWERED_DOWN")) for n in range(2, 500)]
    nodes += [node("c1", state=("IDLE", "CLOUD", "POWERING_UP")), node("n1", state=("DOWN",), reason="fan")]
    shown = squeezed([], nodes)
    assert shown[:3] == [
        "lab 0/4 GPUs 0/8 CPUs 0 running, 0 waiting",
        "2 nodes: 1 powering up, 1 down",
        "498 nodes with 1,992 GPUs powered down: c[2-499]",
    ]
    assert "n1 0 down: fan" in shown and not any(line.startswith("c2") for line in shown)


def test_among_many_nodes_the_idle_gpu_comes_first_and_free_nodes_take_one_row():
    shown = lines(*large())
    assert re.match(r"n700 +in use !··· +0% .* ! 1 idle u0 701", shown[4])
    assert re.match(r"n\[900-999] +free +···· .* 100 nodes", shown[5])


def test_a_job_that_has_ended_holds_nothing_and_says_how_it_ended():
    failed = running(2, "u1", "n1", whole(1))
    failed.state, failed.exit, failed.end_time = JobState.FAILED, Exit(code=3), NOW - 120
    shown = squeezed([running(1, "u0", "n1", whole(0)), failed], [node("n1", whole(0))], "ended")
    assert shown[0] == "lab 1/4 GPUs 1/8 CPUs 1 running, 0 waiting"
    assert shown[4:] == ["2 u1 train F 1 1 8:00 FAILED, exit 3 2m ago on n1"]


def test_one_user_s_view_has_their_gpus_and_the_whole_cluster_s_totals():
    held = whole(0), part(1, "0.5"), part(1, "0.25")
    jobs = [running(1, "u0", "n1", held[0]), running(2, "u0", "n1", held[1]), running(3, "u1", "n1", held[2])]
    shown = squeezed([*jobs, waiting(4, "u0")], [node("n1", *held), node("n2")], user="u1")
    assert shown[0] == "lab 1.75/8 GPUs 3/16 CPUs 3 running, 1 waiting"
    assert shown[4] == "n1 1 0.25 u1 3 train" and "u0" not in "".join(shown)


def test_a_name_stays_text():
    assert (
        "[b]\\x1b:star:" in lines([running(1, "u0", "n1", whole(0), title="[b]\x1b:star:")], [node("n1", whole(0))])[4]
    )


@pytest.mark.parametrize("size", [(80, 24), (40, 9), (200, 50)])
@pytest.mark.parametrize("view", VIEWS)
def test_the_tables_fit_the_screen(view, size):
    width, height = size
    for jobs, nodes in (large(), ([], []), ([waiting(1, "u0")], [node("n1"), node("n2", gpus=0)])):
        tables = fit_view(ClusterSnapshot(CONTEXT, jobs, nodes, 60), view, width, height)
        assert sum(table.extra_lines + row_lines for table, row_lines in tables) <= height
        for table, row_lines in tables:
            shown = rendered(table.draw(0, row_lines, width), width)
            assert len(shown) <= 1 + row_lines and max(map(cell_len, shown)) <= width


def test_a_node_whose_jobs_are_private_says_so():
    assert any(
        line.startswith("n1") and line.endswith("(private)") for line in squeezed([], [node("n1", whole(0))], "nodes")
    )
