"""The daemons' systemd units, made for this installation from the templates beside this file."""

import re
from pathlib import Path

from batchyard.client.errors import Failure
from batchyard.conf.location import installed_command

SYSTEM_UNITS = "/etc/systemd/system"


def unit_text(daemon: str, conf: str) -> str:
    argv = (installed_command(daemon), "-D", "-f", conf)
    template = Path(__file__).with_name(f"{daemon}.service").read_text()
    return template.format(command=" ".join(map(_quote_for_systemd, argv)))


def install_unit(daemon: str, conf: str, directory: Path) -> Path:
    """Slurm's own units have the same names, and are never overwritten."""
    text = unit_text(daemon, conf)
    path = directory / f"{daemon}.service"
    if path.exists() and "batchyard" not in path.read_text(errors="replace"):
        raise Failure(f"{path} exists, and is not batchyard's")
    path.write_text(text, "utf-8")
    path.chmod(0o644)
    return path


def _quote_for_systemd(word: str) -> str:
    if not word.isprintable() or re.search(r"""["'\\$]""", word):
        raise Failure(f"a unit cannot name the path {word}")
    word = word.replace("%", "%%")
    return f'"{word}"' if " " in word else word
