"""What `batchyard simulate` makes of the totals in a trace."""

from decimal import Decimal

import pytest

from batchyard.cli.simulate.trace import read_trace


@pytest.mark.parametrize(
    ("total", "nodes", "per_node"),
    [
        ("gpu=8", 2, 4),
        ("gpu=4", 3, 2),
        ("gpu=0.5", 1, Decimal("0.5")),
        ("gpu=1.5", 3, Decimal("0.5")),
        ("gpu=0.5", 3, Decimal("0.166667")),
        ("gpu=1.5", 1, 2),
        ("gpu=4.5", 3, 2),
        ("scratch=4.5", 3, Decimal("1.5")),
    ],
)
def test_a_total_is_divided_among_the_nodes_and_rounded_up(tmp_path, total, nodes, per_node):
    trace = tmp_path / "trace"
    trace.write_text(f"Submit|Elapsed|ReqTRES\n0|00:01:00|cpu={nodes + 1},gres/{total},node={nodes}\n")
    [job] = read_trace(str(trace))
    assert [gres.count for gres in job.spec.request.gres_per_node] == [per_node]
    assert job.spec.request.cpus_per_task == 2
