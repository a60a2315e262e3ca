"""Makes top.svg again, from a real run of a virtual cluster: `unshare --mount .venv/bin/python docs/top.py`, as root.

The GPUs are the tests' stand-ins, and show the use that is set here. The users are teams' accounts, which exist
only in this mount namespace. It takes a little over a minute, which is how long a GPU must be idle to be marked.
"""

import asyncio
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pytest import MonkeyPatch

from batchyard.cli.batchyard.top.app import TopApp
from batchyard.cli.batchyard.top.feed import ClusterFeed
from batchyard.cli.common.query import CommandContext

DOCS = Path(__file__).resolve().parent
SIZE = (104, 32)
UIDS = {"vision": 61001, "speech": 61002, "robotics": 61003}
JOBS = (
    ("vision", "-J pretrain-vit --gpus=4 -c32 -w node1"),
    ("speech", "-J finetune-asr --gpus=2 -c16 -w node2"),
    ("robotics", "-J notebook --gpus=1 -c4 -w node2"),
    ("speech", "-J eval-wer --gpus=0.5 -c4 -w node2"),
    ("robotics", "-J policy-server --gpus=0.25 -c2 -w node2"),
    ("robotics", "-J lr-sweep --array=0-23%3 --gpus=1 -c8"),
    ("vision", "-J decode-video -c6 -w node3"),
    ("vision", "-J eval-vit --gpus=1 -c8 --dependency=afterok:2"),
    ("speech", "-J pretrain-tts --gpus=4 -c32"),
)
# Percent and GiB of each GPU.
USE = (
    (98, 71),
    (97, 71),
    (99, 72),
    (96, 71),
    (84, 52),
    (81, 52),
    (0, 19),
    (57, 33),
    (66, 12),
    (43, 12),
    (71, 13),
    (0, 0),
)


def run(line, **options):
    return subprocess.run(line.split(), check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def add_users(directory):
    lines = [f"{name}:x:{uid}:{uid}::/:/bin/sh\n" for name, uid in UIDS.items()]
    (directory / "passwd").write_text(Path("/etc/passwd").read_text() + "".join(lines))
    run(f"mount --bind {directory}/passwd /etc/passwd")


def start_cluster(directory):
    sys.path.append(str(DOCS.parent / "testsuite"))
    from stand_in import Machine

    machine = Machine(directory / "machine", MonkeyPatch())
    for minor, (busy, gib) in enumerate(USE):
        machine.nvidia("NVIDIA H100 80GB HBM3", f"GPU-{minor}", minor, busy=busy, used=gib << 30)
    run(f"batchyard up --dir {directory} --nodes 3 --cpus 32 --gpus 4 --conf ClusterName=lab")
    run(f"batchyard down --dir {directory}")
    gres_lines = (
        f"NodeName=node{n + 1} Name=gpu File={machine.root}/dev/nvidia[{4 * n}-{4 * n + 3}]\n" for n in range(3)
    )
    (directory / "etc/gres.conf").write_text("AutoDetect=nvml\n" + "".join(gres_lines))
    run(f"batchyard up --dir {directory}")


def submit_jobs(directory):
    run(f"sbatch -o /dev/null -J tokenize -c2 -w node3 {directory}/failing", user=UIDS["speech"], cwd=directory)
    for user, options in JOBS:
        run(f"sbatch -o /dev/null {options} {directory}/job", user=UIDS[user], cwd=directory)
        time.sleep(2)
    while "idle" not in run("batchyard top"):
        time.sleep(5)


async def take_screenshot():
    app = TopApp(ClusterFeed(CommandContext({}), idle_after=60, with_ended_jobs=True), "overview", user=None)
    async with app.run_test(size=SIZE) as pilot:
        await pilot.pause()
        return app.export_screenshot()


def without_web_fonts(svg):
    svg = re.sub(r"@font-face {.*?}|<!--.*?-->", "", svg, flags=re.S)
    return svg.replace("Fira Code", "Menlo, Consolas, DejaVu Sans Mono")


def main():
    if os.getuid() or os.readlink("/proc/self/ns/mnt") == os.readlink(f"/proc/{os.getppid()}/ns/mnt"):
        sys.exit("run it as root, under `unshare --mount`")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        directory.chmod(0o755)
        (directory / "job").write_text("#!/bin/sh\nsleep 600\n")
        (directory / "failing").write_text("#!/bin/sh\nsleep 3; exit 1\n")
        os.environ["SLURM_CONF"] = f"{directory}/etc/slurm.conf"
        os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        add_users(directory)
        try:
            start_cluster(directory)
            submit_jobs(directory)
            (DOCS / "top.svg").write_text(without_web_fonts(asyncio.run(take_screenshot())))
        finally:
            run(f"batchyard down --dir {directory}")


if __name__ == "__main__":
    main()
