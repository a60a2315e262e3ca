"""Finding the error in the end of a log, and folding errors into causes."""

import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchyard.client.insight.folding import fold
from batchyard.client.insight.log_errors import find_error, first_sentences, last_words
from batchyard.client.insight.output_files import read_tail


def traceback(exception, prefix=""):
    lines = ["Traceback (most recent call last):", '  File "/w/train.py", line 12, in main', "    step()", exception]
    return "".join(f"{prefix}{line}\n" for line in lines)


def torchrun_footer(exit_code):
    return (
        f"E0102 10:00:00.1 77 api.py:1002] failed (exitcode: {exit_code}) local_rank: 1 (pid: 78) of binary: python\n"
        + traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")
        + f"{'=' * 60}\ntrain.py FAILED\n{'-' * 60}\nFailures:\n"
        + "[1]:\n  rank      : 0 (local_rank: 0)\n  error_file: <N/A>\n" * 60
        + f"Root Cause (first observed failure):\n[0]:\n  exitcode  : {exit_code} (pid: 78)\n{'=' * 60}\n"
        + "srun: error: node1: task 0: Exited with exit code 1\n"
    )


PEER_HAS_GONE = traceback("RuntimeError: [pair.cc:553] Connection closed by peer [127.0.0.1]:11150", "[rank0]: ")
WATCHDOG = "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7) ran for 600004 milliseconds"
BAR = " 10%|#  | 1/10 [00:00<00:03,  2.52it/s]\r 50%|###| 5/10 [00:01<00:00, 11.54it/s, loss=0.3]"
PROGRESS = "".join(f"epoch {epoch} loss 0.1\n" for epoch in range(200))
SCRIPT = "/spool/job7.0.-1/slurm_script"


@pytest.fixture
def error_in(tmp_path):
    def find(log):
        (tmp_path / "log").write_bytes(log if isinstance(log, bytes) else log.encode())
        error = find_error(read_tail(bytes(tmp_path / "log"), 1 << 16))
        return error and error.text

    return find


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        ("raise ValueError('loss is NaN\\nat step 7')", "ValueError: loss is NaN"),
        ("raise ValueError('\\nloss is NaN')", "ValueError: loss is NaN"),
        ("class Diverged(Exception): pass\nraise Diverged('at 3')", "Diverged: at 3"),
        ("\nassert False", "AssertionError at <string>:2"),
        ("try: {}['lr']\nexcept KeyError: 1 / 0", "ZeroDivisionError: division by zero"),
        ("try: {}['lr']\nexcept KeyError as e: raise OSError('no') from e", "OSError: no, from KeyError: 'lr'"),
        ("raise ExceptionGroup('workers', [KeyError('lr')])", "KeyError: 'lr'"),
        ("import atexit, warnings\natexit.register(warnings.warn, 'error: leak')\n{}['lr']", "KeyError: 'lr'"),
        ("class A:\n def __del__(self): 1 / 0\na = A()\n{}['lr']", "KeyError: 'lr'"),
        ("def (", "SyntaxError: invalid syntax"),
        ("import argparse; argparse.ArgumentParser('fit').error('no --lr')", "fit: error: no --lr"),
    ],
)
def test_what_python_prints(error_in, program, expected):
    assert error_in(subprocess.run([sys.executable, "-Sc", program], capture_output=True).stderr) == expected


LOGS = {
    "torchrun": (traceback("KeyError: 'lr'", "[rank1]: ") + PEER_HAS_GONE + torchrun_footer(1), "KeyError: 'lr'"),
    "labels": (traceback("KeyError: 'lr'", " 3: [default1]:[rank7]: ") + torchrun_footer(1), "KeyError: 'lr'"),
    "crashed worker": (PEER_HAS_GONE + torchrun_footer(-11), "a worker of torchrun was killed by signal 11 (SIGSEGV)"),
    "watchdog": (f"terminate called after throwing\n  what():  {WATCHDOG}\n{torchrun_footer(-6)}", WATCHDOG),
    "NCCL": ("n1:7:9 [0] init.cc:4 NCCL WARN Duplicate GPU\nn1:7:9 [0] NCCL INFO x\n", "NCCL WARN Duplicate GPU"),
    "Hydra": (
        traceback("KeyError: 'lr'") + "\nSet the environment variable HYDRA_FULL_ERROR=1 for a complete stack trace.\n",
        "KeyError: 'lr'",
    ),
    "the script goes on": (
        traceback("KeyError: 'lr'") + "cp: cannot stat 'a': No such file or directory\n",
        "KeyError: 'lr'",
    ),
    "the program goes on": (traceback("OSError: retrying") + PROGRESS, None),
    "an early complaint": (f"{SCRIPT}: line 2: module: command not found\n{PROGRESS}", None),
    "bash": (f"{SCRIPT}: line 8: pyton: command not found\n", "pyton: command not found"),
    "dash": (f"{SCRIPT}: 3: pyton: not found\n", "pyton: not found"),
    "after a bar": (f"{BAR}{SCRIPT}: line 4: 243 Segmentation fault      (core dumped) ./a\n", "Segmentation fault"),
    "colours": (f"{BAR}\n\x1b[1;35mKeyError\x1b[0m: 'lr'\n", "KeyError: 'lr'"),
    "slurmstepd": (
        "slurmstepd: error: execve(): a: No such file or directory\nsrun: error: n1: tasks 0-1: Killed\n",
        "slurmstepd: error: execve(): a: No such file or directory",
    ),
    "an earlier run": (
        traceback("KeyError: 'lr'") + "\n--- batchyard: run 2 of job 7_3 on node1 at 2026-12-31T13:00:00 ---\nhello\n",
        None,
    ),
    "a metric": ("validation error 0.12\n", None),
    "binary": (bytes(range(256)) * 50 + b"\nKeyError: 'lr'\n", "KeyError: 'lr'"),
}


@pytest.mark.parametrize(("log", "expected"), LOGS.values(), ids=LOGS)
def test_the_error_is_found_among_what_follows_it(error_in, log, expected):
    assert error_in(log) == expected


def test_the_last_words_are_the_program_s_own():
    assert last_words(["no shard 3", "srun: error: node1: task 0: Exited with exit code 1"]) == "no shard 3"


def test_only_what_varies_is_folded():
    out_of_memory = "OutOfMemoryError: CUDA out of memory. Tried to allocate {}. GPU 0 has a total capacity of {}"
    causes = {
        "OutOfMemoryError: CUDA out of memory. Tried to allocate N": [
            first_sentences(out_of_memory.format("20.00 MiB", "1 GiB. Process 7 has some")),
            first_sentences(out_of_memory.format("2.50 GiB", "2 GiB")),
        ],
        "[Errno 2] no file: ...": [f"[Errno 2] no file: '/data/{name}.jpg'" for name in "abcd"],
        "No module named 'a'": ["No module named 'a'"],
        "No module named 'b'": ["No module named 'b'"],
        "float32 loss N at N": ["float32 loss -1e-05 at 0x7f3a", "float32 loss 3 at 0xb000"],
    }
    expected = {message: cause for cause, messages in causes.items() for message in messages}
    assert fold(expected) == expected


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text("ab1-.'/ e\"x0GB"), max_size=8))
def test_every_message_gets_a_cause_and_one_alone_stays_as_it_is(messages):
    assert fold(messages).keys() == set(messages)
    assert all(fold([message]) == {message: message} for message in messages)
