"""Makes top.svg again, from a real run of a virtual cluster: `unshare --mount .venv/bin/python docs/top.py`, as root.

The GPUs are the tests' stand-ins, and show the use that is set here. The users are teams' accounts, which exist
only in this mount namespace. It takes a little over a minute, which is how long a GPU must be idle to be marked.
"""

import io
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pytest import MonkeyPatch
from rich.console import CONSOLE_SVG_FORMAT, Console
from rich.terminal_theme import TerminalTheme
from rich.text import Text

DOCS = Path(__file__).resolve().parent
WIDTH = 100
UIDS = {"vision": 61001, "speech": 61002, "robotics": 61003}
JOBS = (
    ("vision", "-J pretrain-vit --gpus=4 -c32 -w node1"),
    ("speech", "-J finetune-asr --gpus=2 -c16 -w node2"),
    ("robotics", "-J notebook --gpus=1 -c4 -w node2"),
    ("speech", "-J eval-wer --gpus=0.5 -c4 -w node2"),
    ("robotics", "-J policy-server --gpus=0.25 -c2 -w node2"),
    ("robotics", "-J lr-sweep --array=0-23%3 --gpus=1 -c8"),
    ("vision", "-J decode-video -c6 -w node3"),
    ("vision", "-J eval-vit --gpus=1 -c8 --dependency=afterok:1"),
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
COLOURS = (0x000000, 0xF47067, 0x57AB5A, 0xE3B341, 0x539BF5, 0xDCBDFB, 0x56D4DD, 0xCDD9E5)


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


def capture_screen(directory):
    for user, options in JOBS:
        run(f"sbatch -o /dev/null {options} {directory}/job", user=UIDS[user], cwd=directory)
        time.sleep(2)
    while "idle" not in (shown := run("batchyard top", env=os.environ | {"FORCE_COLOR": "1", "COLUMNS": str(WIDTH)})):
        time.sleep(5)
    return shown


def to_svg(shown):
    """Without the fonts that rich would fetch."""
    console = Console(width=WIDTH, record=True, file=io.StringIO())
    console.print(Text.from_ansi(shown.rstrip("\n")), crop=True)
    colours = [tuple(colour.to_bytes(3)) for colour in COLOURS]
    template = re.sub(r"@font-face {{.*?}}|<!--.*?-->", "", CONSOLE_SVG_FORMAT, flags=re.S)
    template = template.replace("Fira Code", "Menlo, Consolas, DejaVu Sans Mono")
    theme = TerminalTheme((28, 33, 40), colours[-1], colours)
    return console.export_svg(title="batchyard top", theme=theme, code_format=template, unique_id="top")


def main():
    if os.getuid() or os.readlink("/proc/self/ns/mnt") == os.readlink(f"/proc/{os.getppid()}/ns/mnt"):
        sys.exit("run it as root, under `unshare --mount`")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        directory.chmod(0o755)
        (directory / "job").write_text("#!/bin/sh\nsleep 600\n")
        os.environ["SLURM_CONF"] = f"{directory}/etc/slurm.conf"
        os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        os.environ["TERM"] = "xterm"
        add_users(directory)
        try:
            start_cluster(directory)
            (DOCS / "top.svg").write_text(to_svg(capture_screen(directory)))
        finally:
            run(f"batchyard down --dir {directory}")


if __name__ == "__main__":
    main()
