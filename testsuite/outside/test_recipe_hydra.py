"""The recipe for a Hydra sweep."""

import re
from pathlib import Path

import pytest
from outside.recipe_page import save_recipe
from outside.tools import TIMEOUT, history, needs, wait_for_empty_queue

import atf

pytestmark = [needs("hydra", "hydra_plugins"), pytest.mark.usefixtures("virtual_cluster", "empty_queue")]


@pytest.mark.parametrize(("request_line", "gpus"), [("gpus_per_node: 1", "1"), ("gres: gpu:0.5", "0.5")])
def test_a_sweep_is_an_array_with_a_task_for_each_combination(request_line, gpus):
    command = save_recipe("A Hydra sweep")
    config = Path("sweep.yaml")
    config.write_text(config.read_text().replace("gpus_per_node: 1", request_line))
    atf.run_command(command, fatal=True, timeout=TIMEOUT)

    results = [path.read_text() for path in sorted(Path("multirun").glob("*/*/[0-9]/result.txt"))]
    combinations = [re.fullmatch(r"lr (.*), seed (.*), GPU [0-3]\n", text).groups() for text in results]
    assert combinations == [("0.1", "0"), ("0.1", "1"), ("0.01", "0"), ("0.01", "1")]
    wait_for_empty_queue()
    [first_task] = Path("multirun").glob("*/*/.submitit/*_0")
    array_id = first_task.name.removesuffix("_0")
    tasks = history(f"-j {array_id}", "State,AllocTRES")
    assert [state for state, _ in tasks] == ["COMPLETED"] * 4
    assert all(f"gres/gpu={gpus}" in tres.split(",") for _, tres in tasks)
