"""Tables of keys, and the reading of `Key=Value` pairs against one."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from batchyard.conf.files.problems import Limit, Place, Report, did_you_mean
from batchyard.conf.files.support import (
    OFF,
    RETIRED,
    UNKNOWN,
    WORKS,
    Label,
    Support,
    ValueSupport,
    each,
    find_value,
    harmless,
    loss,
)
from batchyard.conf.files.values import FLAGS, NULL, TEXT, Kind, split

_REPLACED = harmless("a later setting replaces it")
_KEY_AFTER_BLANK = re.compile(r"\s(\w+)\s*=")
_ITEMS = Limit(1 << 22, "names and other items in lists")
_UNKNOWN_VALUES = Limit(1000, "unknown values")


class Pair(NamedTuple):
    key: str  # empty for a stray word
    value: str | None  # None for `Key=` at the end of a line
    place: Place = Place()
    detached: bool = False  # a blank stands between the `=` and the value


class Key(NamedTuple):
    name: str
    kind: Kind = TEXT
    default: str = ""  # as a file would spell it
    field: str = ""  # the record field that holds it
    aliases: tuple[str, ...] = ()
    repeats: bool = False  # its values are tuples, and add up
    rival: str = ""  # a key that this one replaces
    retired: bool = False
    note: str = ""  # on a key that works
    support: Support | None = None  # the class of the values that `values` lacks; None: they work, if it has a field
    values: ValueSupport = {}
    is_list: bool = False  # each item of its list has a class of its own

    @property
    def own_support(self) -> Support:
        if self.support:
            return self.support
        return Support(Label.WORKS, self.note) if self.field else UNKNOWN

    def classes(self, text: str) -> Iterator[tuple[str, Support]]:
        """Each value in the text with its class. The value is empty where the class is that of the whole key."""
        items = split(text.removeprefix("=")) if self.is_list else (text,)
        if not any(items):
            yield "", WORKS if self.field else OFF
        elif self.values or self.is_list:
            yield from map(self._class_of, items)
        elif self.own_support.label is Label.LOSS and self._is_default(text):
            yield "", OFF
        else:
            yield "", self.own_support

    def _is_default(self, text: str) -> bool:
        return bool(self.default) and self.kind.parse(text) == self.kind.parse(self.default)

    def _class_of(self, item: str) -> tuple[str, Support]:
        if spelling := find_value(self.values, item):
            return spelling.removesuffix("=#"), self.values[spelling]
        name, _, _ = item.partition("=")  # an argument may be a secret
        return "" if self.retired else name, self.own_support

    def show(self, setting: "Setting | None" = None) -> str:
        """The value, or else the default, as scontrol prints it."""
        text = setting.text if setting else self.default
        if not text or not self.kind.show:
            return text or NULL
        return self.kind.show(setting.value if setting else self.kind.parse(text))


class Setting(NamedTuple):
    value: Any
    text: str
    place: Place = Place()


class Values(dict[str, Setting]):
    """Settings, by the proper names of their keys."""

    def value(self, name: str, default: Any = None) -> Any:
        return self[name].value if name in self else default


def retired(names: str, support: Support = RETIRED) -> list[Key]:
    """Keys that Slurm no longer has. With a loss, it is that of a site that still turns them on."""
    off = each("no false 0 none", RETIRED) if support.label is Label.LOSS else {}
    return [Key(name, retired=True, support=support, values=off) for name in names.split()]


def parameters(name: str, values: ValueSupport, field: str = "", kind: Kind = FLAGS) -> Key:
    """A list in which Slurm takes any word, so that a misspelt one would go unnoticed."""
    return Key(name, kind, field=field, support=UNKNOWN, values=values, is_list=True)


class Table:
    """The keys of one kind of line. `record` is the key that opens such a line, or empty for a file's own settings."""

    def __init__(self, file: str, record: str, *keys: Key) -> None:
        self.file = file
        self.record = record
        self.keys = keys
        self._by_name = {name.lower(): key for key in keys for name in (key.name, *key.aliases)}

    def __contains__(self, name: str) -> bool:
        return name.lower() in self._by_name

    def __getitem__(self, name: str) -> Key:
        return self._by_name[name.lower()]

    def opens(self, line: list[Pair]) -> bool:
        return line[0].key.lower() == self.record.lower()

    def read(self, pairs: Iterable[Pair], report: Report) -> Values:
        """Reports bad pairs, and returns the rest."""
        values = Values()
        for pair in pairs:
            try:
                self._store(pair, values, report)
            except ValueError as error:
                report.error(pair.place, str(error))
        return values

    def read_line(self, line: list[Pair], report: Report) -> Values:
        return self.read(self._rejoin(line, report), report)

    def read_settings(self, lines: Iterable[list[Pair]], report: Report) -> Values:
        """Reads lines that should each hold one setting."""
        pairs = []
        for line in lines:
            on_line = self._rejoin(line, report)
            if sum(pair.key in self for pair in on_line) > 1:
                report.warn(line[0].place, "Slurm takes only one of these settings on a line")
            pairs += on_line
        return self.read(pairs, report)

    def inherit(self, defaults: Values, values: Values) -> Values:
        replaced = {self[name].rival for name in values}
        return Values({name: setting for name, setting in defaults.items() if name not in replaced} | values)

    def fields(self, values: Values) -> dict[str, Any]:
        return {self[name].field: setting.value for name, setting in values.items() if self[name].field}

    def show(self, values: Values) -> Iterator[tuple[str, str]]:
        for key in self.keys:
            if key.repeats and (items := values.value(key.name)):
                yield from ((f"{key.name}[{index}]", str(item)) for index, item in enumerate(items))
            elif not key.retired:
                yield key.name, key.show(values.get(key.name))

    def _rejoin(self, line: list[Pair], report: Report) -> list[Pair]:
        """Puts together the lists that a blank beside a comma has split."""
        pairs = line[:1]
        for pair in line[1:]:
            last = pairs[-1]
            rest = f"{pair.key}{pair.key and '='}{pair.value or ''}"
            if last.key and last.value and pair.key not in self and "," in (last.value[-1], rest[0]):
                report.warn(pair.place, f"{last.key}: a blank beside a comma is ignored")
                pairs[-1] = last._replace(value=last.value + rest)
            elif pair.key or last.key:  # one error is enough for a run of stray words
                pairs.append(pair)
        return pairs

    def _store(self, pair: Pair, values: Values, report: Report) -> None:
        key, text = self._key(pair), pair.value
        if key.retired:
            report.warn(pair.place, f"{key.name} was retired from Slurm, and is ignored")
            _classify(key, text or "", pair.place, report)
        elif text is None and key.name != self.record:
            report.warn(pair.place, f"{key.name} has no value, and is ignored")
        elif text is None or (pair.detached and "=" in text and text.partition("=")[0] in self):
            raise ValueError(f"{key.name} has no value")
        else:
            self._check_quotes(key, text, pair.place, report)
            setting = _parse(key, text, pair.place, report)
            if key.repeats:
                setting = setting._replace(value=values.value(key.name, ()) + setting.value)
            elif earlier := values.get(key.name):
                report.forget(earlier.place, key.name)
                if earlier.place != pair.place:
                    report.classify(earlier.place, key.name, _REPLACED)
            _classify(key, setting.text, pair.place, report)
            if isinstance(setting.value, tuple):
                report.count(pair.place, _ITEMS, len(setting.value))
            if values.pop(key.rival, None):
                report.warn(pair.place, f"{key.name} replaces {key.rival}: only one of them can be set")
            values[key.name] = setting

    def _check_quotes(self, key: Key, text: str, place: Place, report: Report) -> None:
        """Quotes round several settings would make them one value, and drop all but the first."""
        if key.kind is TEXT:  # a reason or a command may hold anything
            return
        if inner := next((name for name in _KEY_AFTER_BLANK.findall(text) if name in self), None):
            raise ValueError(f"the quotes after {key.name}= also take in {inner}=; put quotes round one value only")
        if len(text) > 1 and text[0] == text[-1] == "'":
            report.warn(place, f"{key.name}: single quotes are part of the value; write double quotes or none")

    def _key(self, pair: Pair) -> Key:
        if not pair.key:
            raise ValueError(f"expected Key=Value, but found {pair.value!r} (a value with blanks needs double quotes)")
        if key := self._by_name.get(pair.key.lower()):
            return key
        where = f" on a {self.record} line" if self.record else ""
        hint = did_you_mean(pair.key, (key.name for key in self.keys if not key.retired))
        raise ValueError(f"unknown key {pair.key}{where}{hint}")


def _parse(key: Key, text: str, place: Place, report: Report) -> Setting:
    if key.kind.mend and (mended := key.kind.mend(text)):
        report.warn(place, f"{key.name}={text} is read as {key.name}={mended}")
        text = mended
    try:
        value = key.kind.parse(text)
    except ValueError as error:
        raise ValueError(f"{key.name}: {error}") from None
    return Setting(value, text, place)


def _classify(key: Key, text: str, place: Place, report: Report) -> None:
    for value, support in key.classes(text):
        if support is UNKNOWN:
            report.count(place, _UNKNOWN_VALUES, 1)
            support = loss(UNKNOWN.why + did_you_mean(value, key.values))
        report.classify(place, key.name, support, value)
