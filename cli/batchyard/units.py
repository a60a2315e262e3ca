"""The daemons' systemd units, made for this installation."""

import re
from pathlib import Path

from batchyard.client.errors import Failure
from batchyard.conf.location import installed_command

FOLDER = "/etc/systemd/system"


def unit(daemon: str, conf: str) -> str:
    command = " ".join(map(_word, (installed_command(daemon), "-D", "-f", conf)))
    return Path(__file__).with_name(f"{daemon}.service").read_text().format(command=command)


def install(daemon: str, conf: str, folder: Path) -> Path:
    text, path = unit(daemon, conf), folder / f"{daemon}.service"
    if path.exists() and "batchyard" not in path.read_text(errors="replace"):
        raise Failure(f"{path} exists, and is not batchyard's")
    path.write_text(text, "utf-8")
    path.chmod(0o644)
    return path


def _word(text: str) -> str:
    if not text.isprintable() or re.search(r"""["'\\$]""", text):
        raise Failure(f"a unit cannot name the path {text}")
    return (f'"{text}"' if " " in text else text).replace("%", "%%")
