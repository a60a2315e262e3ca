"""The envelope round every JSON answer, and the shapes that recur inside it."""

import re
from typing import Any

from msgspec import json

from batchyard.client.views.context import Viewer, group_name, user_name
from batchyard.conf.values.signals import signal_name
from batchyard.conf.version import SLURM_VERSION
from batchyard.sched.model.job import Exit
from batchyard.sched.model.tres import TresCounts

JsonObject = dict[str, Any]

_UNESCAPED_CONTROLS = re.compile("[\x7f-\x9f]")  # JSON allows them, but terminals act on them
_TRES_IDS = {"cpu": 1, "mem": 2, "node": 4, "billing": 5, "fs/disk": 6, "vmem": 7, "pages": 8}


def encode_document(
    body: JsonObject, *, viewer: Viewer, cluster_name: str, command: list[str], data_parser: str, compact: bool
) -> str:
    """The text of a whole answer: the body, with the `meta`, `errors` and `warnings` that Slurm adds to each."""
    major, minor, micro = SLURM_VERSION.split(".")
    meta = {
        "plugin": {"type": "", "name": "", "data_parser": f"data_parser/{data_parser}", "accounting_storage": ""},
        "client": {"source": "", "user": user_name(viewer.uid), "group": group_name(viewer.gid)},
        "command": command,
        "slurm": {
            "version": {"major": major, "minor": minor, "micro": micro},
            "release": SLURM_VERSION,
            "cluster": cluster_name,
        },
    }
    encoded = json.Encoder(decimal_format="number").encode({**body, "meta": meta, "errors": [], "warnings": []})
    if not compact:
        encoded = json.format(encoded)
    return _UNESCAPED_CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", encoded.decode())


def optional_number(value: float | None) -> JsonObject:
    return {"set": value is not None, "infinite": False, "number": int(value or 0)}


def limit_number(value: int | None) -> JsonObject:
    """None and 0 are no limit."""
    return optional_number(value) if value else {"set": False, "infinite": True, "number": 0}


def limit_in_minutes(seconds: int | None) -> JsonObject:
    return limit_number(seconds and -(-seconds // 60))


def decoded(path: bytes) -> str:
    return path.decode(errors="backslashreplace")


def exit_code(exit: Exit) -> JsonObject:
    return {
        "status": ["SIGNALED" if exit.signal else "ERROR" if exit.code else "SUCCESS"],
        "return_code": optional_number(None if exit.signal else exit.code),
        "signal": {"id": optional_number(exit.signal or None), "name": signal_name(exit.signal) if exit.signal else ""},
    }


def tres_list(counts: TresCounts) -> list[JsonObject]:
    return [
        {"type": key.partition("/")[0], "name": key.partition("/")[2], "id": _TRES_IDS.get(key, 0), "count": count}
        for key, count in counts.items()
    ]
