"""The envelope round every JSON answer, and the shapes that recur inside it."""

import os
import re
from typing import Any

from msgspec import json

from batchyard.cli.common.query import DATA_PARSERS
from batchyard.client.values import text
from batchyard.client.views.context import ViewContext, group_name, user_name
from batchyard.client.views.units import Tres
from batchyard.conf.values.signals import signal_name
from batchyard.conf.version import SLURM_VERSION
from batchyard.sched.model.job import Exit

JsonObject = dict[str, Any]

_UNESCAPED_CONTROLS = re.compile("[\x7f-\x9f]")  # JSON allows them, but terminals act on them
_TRES_IDS = {"cpu": 1, "mem": 2, "node": 4, "billing": 5, "fs/disk": 6, "vmem": 7, "pages": 8}


def lines(context: ViewContext, argv: list[str], body: JsonObject, cluster: str | None = None) -> list[str]:
    parser = context.values["json"] if context.values["json"] in DATA_PARSERS else DATA_PARSERS[-1]
    meta = {
        "plugin": {"type": "", "name": "", "data_parser": f"data_parser/{parser}", "accounting_storage": ""},
        "client": {"source": "", "user": user_name(os.getuid()), "group": group_name(os.getgid())},
        "command": list(map(text, argv)),
        "slurm": {
            "version": dict(zip(("major", "minor", "micro"), SLURM_VERSION.split("."), strict=True)),
            "release": SLURM_VERSION,
            "cluster": context.name if cluster is None else cluster,
        },
    }
    encoded = json.Encoder(decimal_format="number").encode({**body, "meta": meta, "errors": [], "warnings": []})
    document = (encoded if os.environ.get("SLURM_JSON") == "compact" else json.format(encoded)).decode()
    return [_UNESCAPED_CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", document)]


def number(value: float | None) -> JsonObject:
    return {"set": value is not None, "infinite": False, "number": int(value or 0)}


def limit(value: int | None) -> JsonObject:
    """None and 0 are no limit."""
    return number(value) if value else {"set": False, "infinite": True, "number": 0}


def minutes(seconds: int | None) -> JsonObject:
    return limit(seconds and -(-seconds // 60))


def decoded(path: bytes) -> str:
    return path.decode(errors="backslashreplace")


def exit_code(exit: Exit) -> JsonObject:
    return {
        "status": ["SIGNALED" if exit.signal else "ERROR" if exit.code else "SUCCESS"],
        "return_code": number(None if exit.signal else exit.code),
        "signal": {"id": number(exit.signal or None), "name": signal_name(exit.signal) if exit.signal else ""},
    }


def tres_list(counts: Tres) -> list[JsonObject]:
    return [
        {"type": key.partition("/")[0], "name": key.partition("/")[2], "id": _TRES_IDS.get(key, 0), "count": count}
        for key, count in counts.items()
    ]
