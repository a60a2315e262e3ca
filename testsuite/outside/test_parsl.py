"""Parsl's SlurmProvider, with its SrunLauncher."""

import json
import os

import pytest
from outside.tools import PROGRAMS, TIMEOUT, history, needs, wait_for_empty_queue

import atf

pytestmark = [needs("parsl"), pytest.mark.usefixtures("virtual_cluster", "empty_queue")]


def test_a_block_spans_two_nodes_and_is_cancelled_at_the_end():
    report = json.loads(atf.run_command_output(f"python {PROGRAMS}/parsl_block.py", fatal=True, timeout=TIMEOUT))
    assert report == {"places": [["node1", "0,1"], ["node2", "0,1"]], "states": ["RUNNING"]}
    wait_for_empty_queue()
    assert history("", "State,NNodes") == [[f"CANCELLED by {os.getuid()}", "2"]]
