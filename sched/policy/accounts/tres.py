"""Trackable resources: their names, and the lists in which limits are given."""

import re

from batchyard.conf.records import Amount
from batchyard.conf.values.sizes import parse_amount

BUILT_IN = ("cpu", "mem", "energy", "node", "billing", "fs/disk", "vmem", "pages")
LARGEST = 2**64 - 16

_ITEM = re.compile(r"([a-z]+(?:/[\w:.@+-]{1,200}?)?)(?:([+-]?)=|:)(-1|[0-9.]{1,40})([kmgtp]?)b?", re.A)


def amend(limit: dict[str, Amount], text: str, sign: str = "") -> dict[str, Amount]:
    """After `cpu=4,mem+=2G,node=-1`. Whatever that does not name stays."""
    result = dict(limit)
    for item in text.lower().split(","):
        if not (match := _ITEM.fullmatch(item.strip())):
            raise ValueError(f"{item!r} is not TRES=AMOUNT")
        name, own_sign, digits, suffix = match.groups("")
        if name not in BUILT_IN and not name.startswith(("gres/", "license/")):
            raise ValueError(f"no TRES known by type {name}: use cpu, mem, node, billing, gres/NAME or license/NAME")
        if digits == "-1":
            result.pop(name, None)
            continue
        amount, before = _amount(name, digits, suffix), result.get(name, 0)
        total = {"": amount, "+": before + amount, "-": before - amount}[own_sign or sign]
        total = max(0, min(total, LARGEST))
        result[name] = int(total) if total == int(total) else total
    return result


def _amount(name: str, digits: str, suffix: str) -> Amount:
    amount = int(digits) if digits.isdecimal() else parse_amount(digits)
    scaled = amount * (1 << 10 * ("kmgtp".index(suffix) + 1) if suffix else 1)
    if name in ("mem", "vmem") and suffix:
        return -(-int(scaled) >> 20)
    if scaled != int(scaled) and not name.startswith(("gres/", "license/")):
        raise ValueError(f"{name} is counted in whole numbers")
    return scaled


def names_in(text: str) -> list[str]:
    """Of the resources that such a list gives an amount."""
    return [match[1] for item in text.split(",") if (match := _ITEM.fullmatch(item.strip())) and match[3] != "-1"]
