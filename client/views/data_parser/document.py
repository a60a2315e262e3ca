"""The envelope around every JSON or YAML answer, and the shapes that recur inside it."""

import re
from math import ceil
from typing import Any

from msgspec import json

from batchyard.client.views.context import Viewer, group_name, user_name
from batchyard.client.views.data_parser import DataParserFormat
from batchyard.client.views.field import FieldTable, R
from batchyard.conf.values.signals import signal_name
from batchyard.conf.version import SLURM_VERSION
from batchyard.sched.model.job import Exit
from batchyard.sched.model.tres import BUILT_IN_TRES, TresCounts

JsonObject = dict[str, Any]

_UNESCAPED_CONTROLS = re.compile("[\x7f-\x9f]")  # JSON allows them, but terminals act on them
_TRES_IDS = {name: number for number, name in enumerate(BUILT_IN_TRES, start=1)}
_OPTIONAL_NUMBER_KEYS = {"set", "infinite", "number"}


def encode_document(
    body: JsonObject, *, viewer: Viewer, cluster_name: str, command: list[str], form: DataParserFormat, compact: bool
) -> str:
    """The text of a whole answer: the body, with the `meta`, `errors` and `warnings` that Slurm adds to each."""
    major, minor, micro = SLURM_VERSION.split(".")
    meta = {
        "plugin": {"type": "", "name": "", "data_parser": f"data_parser/{form.data_parser}", "accounting_storage": ""},
        "client": {"source": "", "user": user_name(viewer.uid), "group": group_name(viewer.gid)},
        "command": command,
        "slurm": {
            "version": {"major": major, "minor": minor, "micro": micro},
            "release": SLURM_VERSION,
            "cluster": cluster_name,
        },
    }
    document = {**body, "meta": meta, "errors": [], "warnings": []}
    encoded = json.Encoder(decimal_format="number").encode(_as_complex(document) if form.complex else document)
    if form.yaml:
        return _as_yaml(encoded, compact)
    if not compact:
        encoded = json.format(encoded)
    return _UNESCAPED_CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", encoded.decode())


def _as_complex(value: Any) -> Any:
    """Under the parameter `complex`, an optional number is plain, and what is not set is null."""
    if isinstance(value, list | tuple):
        return [_as_complex(item) for item in value]
    if not isinstance(value, dict):
        return None if value == "" else value
    if value.keys() != _OPTIONAL_NUMBER_KEYS:
        return {key: _as_complex(item) for key, item in value.items()}
    if value["infinite"]:
        return "Infinity"
    return value["number"] if value["set"] else None


def _as_yaml(encoded_json: bytes, compact: bool) -> str:
    """YAML is made from the JSON, so that the two cannot differ."""
    import yaml

    text = yaml.dump(
        json.decode(encoded_json),
        Dumper=yaml.CSafeDumper,
        default_flow_style=compact,
        sort_keys=False,
        version=(1, 1),
        explicit_end=True,
    )
    return text.removesuffix("\n")


def optional_number(value: float | None) -> JsonObject:
    """Slurm's form for a number that may be unset or infinite."""
    return {"set": value is not None, "infinite": False, "number": int(value or 0)}


def limit_number(value: int | None) -> JsonObject:
    """The same for a limit, where None and 0 are infinite."""
    return optional_number(value) if value else {"set": False, "infinite": True, "number": 0}


def limit_in_minutes(seconds: int | None) -> JsonObject:
    return limit_number(ceil(seconds / 60) if seconds else None)


def bytes_to_text(data: bytes) -> str:
    """Paths and command lines need not be UTF-8, but JSON must be."""
    return data.decode(errors="backslashreplace")


def field_values(row: R, table: FieldTable[R], field_names: dict[str, str]) -> JsonObject:
    """The row's values of some fields, which are given by their keys in JSON. An unset value is an empty string."""
    values = {}
    for key, name in field_names.items():
        value = table[name].value(row)
        if isinstance(value, bytes):
            value = bytes_to_text(value)
        values[key] = "" if value is None else value
    return values


def dump_exit_code(exit: Exit) -> JsonObject:
    if exit.signal:
        return {
            "status": ["SIGNALED"],
            "return_code": optional_number(None),
            "signal": {"id": optional_number(exit.signal), "name": signal_name(exit.signal)},
        }
    return {
        "status": ["ERROR" if exit.code else "SUCCESS"],
        "return_code": optional_number(exit.code),
        "signal": {"id": optional_number(None), "name": ""},
    }


def dump_tres(counts: TresCounts) -> list[JsonObject]:
    dumped = []
    for tres, count in counts.items():
        tres_type, _, name = tres.partition("/")
        dumped.append({"type": tres_type, "name": name, "id": _TRES_IDS.get(tres, 0), "count": count})
    return dumped
