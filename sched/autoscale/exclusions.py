"""The nodes that power saving leaves up: SuspendExcNodes, SuspendExcParts and SuspendExcStates."""

import re

from msgspec.structs import replace

from batchyard.conf.files.power import EXCLUSION_KEYS
from batchyard.conf.files.values import NULL, split
from batchyard.conf.records import Config
from batchyard.conf.values import hostlist
from batchyard.sched.handlers.queries import node_state
from batchyard.sched.model.bitmaps import lowest_bits
from batchyard.sched.model.elastic import UpdateExclusions
from batchyard.sched.model.events import RpcReceived
from batchyard.sched.model.replies import Done, Refused
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.node_table import Node

_KEYS = {key.name: key for key in EXCLUSION_KEYS}


def spared(cluster: ClusterState, idle: list[Node]) -> int:
    """Where a list has a count, the nodes that are not due to go anyway count first."""
    node_table, settings = cluster.node_table, cluster.settings
    bits, due = 0, sum(node.bit for node in idle)
    for name in settings.suspend_exc_parts:
        bits |= node_table.partition_nodes.get(name, 0)
    for node in idle if settings.suspend_exc_states else ():
        bits |= node.bit * any(flag.lower() in settings.suspend_exc_states for flag in node_state(cluster, node))
    for words, count in settings.suspend_exc_nodes:
        listed = node_table.resolve_names(words)
        up = listed & node_table.usable & ~node_table.idle_powered_off
        staying = (up & (bits | ~due)).bit_count()
        bits |= listed if count is None else lowest_bits(up & due & ~bits, max(0, count - staying))
    return bits


def update(cluster: ClusterState, event: RpcReceived, call: UpdateExclusions) -> Done:
    cluster.auth.require_administrator(event.caller)
    texts = _texts(cluster.config)
    try:
        for word, text in call.values.items():
            name = word.rstrip("+-")
            if name not in _KEYS:
                raise ValueError(f"{name} is none of {', '.join(_KEYS)}")
            texts[name] = _combined(name, texts[name], word[len(name) :], text)
        cluster.configure(_with(cluster.config, texts))
    except ValueError as error:
        raise Refused("Invalid argument", str(error)) from None
    cluster.saving.on_reconfigure()
    return Done()


def kept(old: Config, new: Config) -> Config:
    return _with(new, _texts(old)) if "keeppowersavesettings" in new.settings.reconfig_flags else new


def _texts(config: Config) -> dict[str, str]:
    return dict.fromkeys(_KEYS, "") | {name: text for name, text in config.shown if name in _KEYS and text != NULL}


def _combined(name: str, old: str, operator: str, text: str) -> str:
    if not operator:
        return text
    if name == "SuspendExcNodes" and re.search(r":\d", old + text):
        raise ValueError("+= and -= cannot change a list that has counts")
    expand = hostlist.expand if name == "SuspendExcNodes" else split
    fold = str.upper if name == "SuspendExcStates" else str
    before, given = list(expand(fold(old))), list(expand(fold(text)))
    items = list(dict.fromkeys(before + given)) if operator == "+" else [each for each in before if each not in given]
    return hostlist.compress(items) if name == "SuspendExcNodes" else ",".join(items)


def _with(config: Config, texts: dict[str, str]) -> Config:
    fields = {_KEYS[name].field: _KEYS[name].kind.parse(text) for name, text in texts.items()}
    shown = tuple((name, texts.get(name, text) or NULL) for name, text in config.shown)
    return replace(config, settings=replace(config.settings, **fields), shown=shown)
