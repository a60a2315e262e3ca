"""Tables of keys, and the reading of `Key=Value` pairs against one.

Reading a pair parses its value and classifies it in the report. A bad pair is reported and left out, and the rest of
its line is still read. Keys ignore case, and the last value of a key wins unless the key repeats.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from batchyard.conf.files.problems import ConfReport, FilePosition, InputLimit, did_you_mean
from batchyard.conf.files.support import (
    OFF,
    RETIRED,
    UNKNOWN,
    WORKS,
    Support,
    SupportByValue,
    SupportLevel,
    find_spelling,
    harmless,
    loss,
    same_support,
)
from batchyard.conf.files.value_types import FLAGS, NULL, TEXT, ValueType, split_list

_REPLACED = harmless("a later setting replaces it")
_KEY_AFTER_BLANK = re.compile(r"\s(\w+)\s*=")
_LIST_ITEMS_LIMIT = InputLimit(1 << 22, "names and other items in lists")
_UNKNOWN_VALUES_LIMIT = InputLimit(1000, "unknown values")  # each costs a search for a similar one


class KeyValuePair(NamedTuple):
    key: str  # empty for a stray word
    value: str | None  # None for `Key=` at the end of a line
    position: FilePosition = FilePosition()
    detached: bool = False  # a blank stands between the `=` and the value


ConfLine = list[KeyValuePair]  # never empty


class ParsedValue(NamedTuple):
    value: Any
    text: str  # as it was written, or respelt
    position: FilePosition = FilePosition()


class ParsedValues(dict[str, ParsedValue]):
    """The values of a line or a file, by the proper names of their keys."""

    def value(self, name: str, default: Any = None) -> Any:
        return self[name].value if name in self else default

    def position(self, name: str, default: FilePosition) -> FilePosition:
        return self[name].position if name in self else default


class Key(NamedTuple):
    """One row of a table of keys."""

    name: str
    type: ValueType = TEXT
    default: str = ""  # as a file would spell it
    field: str = ""  # the record field that holds it; empty if nothing reads it
    aliases: tuple[str, ...] = ()
    repeats: bool = False  # its values are tuples, and add up
    excludes: str = ""  # a key that this one replaces, since only one of the two can be set
    retired: bool = False
    note: str = ""  # for the docs, on a key that works
    support: Support | None = None  # of the values that `values` lacks; None means that they work, if it has a field
    values: SupportByValue = {}  # the support of particular values
    is_list: bool = False  # each item of its list is classified by itself

    @property
    def default_support(self) -> Support:
        """The support of a value that `values` lacks."""
        if self.support:
            return self.support
        return Support(SupportLevel.WORKS, self.note) if self.field else UNKNOWN

    def support_by_value(self, text: str) -> Iterator[tuple[str, Support]]:
        """Each value in the text with its support. The value is empty where the support is that of the whole key."""
        items = split_list(text.removeprefix("=")) if self.is_list else (text,)
        if not any(items):
            yield "", WORKS if self.field else OFF
        elif self.values or self.is_list:
            yield from map(self._support_of_item, items)
        elif self.default_support.is_loss and self._is_default(text):
            yield "", OFF
        else:
            yield "", self.default_support

    def _is_default(self, text: str) -> bool:
        return bool(self.default) and self.type.parse(text) == self.type.parse(self.default)

    def _support_of_item(self, item: str) -> tuple[str, Support]:
        if spelling := find_spelling(self.values, item):
            return spelling.removesuffix("=#"), self.values[spelling]
        if self.retired:
            return "", self.default_support
        name, _, _ = item.partition("=")  # the argument is left out, since it may be a secret
        return name, self.default_support

    def format(self, parsed: ParsedValue | None = None) -> str:
        """The value, or else the default, as scontrol prints it."""
        text = parsed.text if parsed else self.default
        if not text or not self.type.format:
            return text or NULL
        return self.type.format(parsed.value if parsed else self.type.parse(text))


def retired_keys(names: str, support: Support = RETIRED) -> list[Key]:
    """Keys that Slurm no longer has. If the support is a loss, it holds only for a site that still turns them on."""
    turned_off = same_support("no false 0 none", RETIRED) if support.is_loss else {}
    return [Key(name, retired=True, support=support, values=turned_off) for name in names.split()]


def parameter_list(name: str, values: SupportByValue, field: str = "", type: ValueType = FLAGS) -> Key:
    """A list in which Slurm takes any word, so that a misspelt one would go unnoticed. Here that is a loss."""
    return Key(name, type, field=field, support=UNKNOWN, values=values, is_list=True)


class KeyTable:
    """The keys of one kind of line."""

    def __init__(self, file: str, opening_key: str, *keys: Key) -> None:
        self.file = file
        self.opening_key = opening_key  # such as NodeName; empty for a file's global settings
        self.keys = keys
        self._by_name = {name.lower(): key for key in keys for name in (key.name, *key.aliases)}

    def __contains__(self, name: str) -> bool:
        return name.lower() in self._by_name

    def __getitem__(self, name: str) -> Key:
        return self._by_name[name.lower()]

    def matches_line(self, line: ConfLine) -> bool:
        return line[0].key.lower() == self.opening_key.lower()

    def read_pairs(self, pairs: Iterable[KeyValuePair], report: ConfReport) -> ParsedValues:
        values = ParsedValues()
        for pair in pairs:
            try:
                self._read_pair(pair, values, report)
            except ValueError as error:
                report.error(pair.position, str(error))
        return values

    def read_line(self, line: ConfLine, report: ConfReport) -> ParsedValues:
        return self.read_pairs(self._rejoin_lists(line, report), report)

    def read_settings(self, lines: Iterable[ConfLine], report: ConfReport) -> ParsedValues:
        """Read lines that should each hold one setting."""
        pairs = []
        for line in lines:
            rejoined = self._rejoin_lists(line, report)
            if len([pair for pair in rejoined if pair.key in self]) > 1:
                report.warn(line[0].position, "Slurm takes only one of these settings on a line")
            pairs += rejoined
        return self.read_pairs(pairs, report)

    def were_all_read(self, pairs: Iterable[KeyValuePair], values: ParsedValues) -> bool:
        """False if a bad value was left out. Checking such a line as a whole would only add misleading errors."""
        return all(self[pair.key].name in values for pair in pairs if pair.key in self and pair.value)

    def with_defaults(self, values: ParsedValues, defaults: ParsedValues) -> ParsedValues:
        """A line's values over those of the DEFAULT line, without any default that one of its own excludes."""
        excluded = {self[name].excludes for name in values}
        return ParsedValues({name: parsed for name, parsed in defaults.items() if name not in excluded} | values)

    def record_fields(self, values: ParsedValues) -> dict[str, Any]:
        return {self[name].field: parsed.value for name, parsed in values.items() if self[name].field}

    def format(self, values: ParsedValues) -> Iterator[tuple[str, str]]:
        """Every key with its value or default, as scontrol prints them."""
        for key in self.keys:
            if key.repeats and values.value(key.name):
                for index, item in enumerate(values.value(key.name)):
                    yield f"{key.name}[{index}]", str(item)
            elif not key.retired:
                yield key.name, key.format(values.get(key.name))

    def _rejoin_lists(self, line: ConfLine, report: ConfReport) -> ConfLine:
        """Put together the lists that a blank beside a comma has split, as in `Features=a, b`."""
        pairs = line[:1]
        for pair in line[1:]:
            previous = pairs[-1]
            text = f"{pair.key}={pair.value or ''}" if pair.key else pair.value or ""
            may_continue = previous.key and pair.key not in self
            if may_continue and previous.value and (previous.value.endswith(",") or text.startswith(",")):
                report.warn(pair.position, f"{previous.key}: a blank beside a comma is ignored")
                pairs[-1] = previous._replace(value=previous.value + text)
            elif pair.key or previous.key:  # one error is enough for a run of stray words
                pairs.append(pair)
        return pairs

    def _read_pair(self, pair: KeyValuePair, values: ParsedValues, report: ConfReport) -> None:
        key = self._find_key(pair)
        if key.retired:
            report.warn(pair.position, f"{key.name} was retired from Slurm, and is ignored")
            _classify_value(key, pair.value or "", pair.position, report)
        elif pair.value is None and key.name != self.opening_key:
            report.warn(pair.position, f"{key.name} has no value, and is ignored")
        elif pair.value is None or (pair.detached and self._starts_with_key(pair.value)):  # as in `Gres= CPUs=4`
            raise ValueError(f"{key.name} has no value")
        else:
            self._check_quotes(key, pair.value, pair.position, report)
            _store_value(key, _parse_value(key, pair.value, pair.position, report), values, report)

    def _starts_with_key(self, text: str) -> bool:
        name, equals, _ = text.partition("=")
        return bool(equals) and name in self

    def _find_key(self, pair: KeyValuePair) -> Key:
        if not pair.key:
            raise ValueError(f"expected Key=Value, but found {pair.value!r} (a value with blanks needs double quotes)")
        if key := self._by_name.get(pair.key.lower()):
            return key
        where = f" on a {self.opening_key} line" if self.opening_key else ""
        hint = did_you_mean(pair.key, (key.name for key in self.keys if not key.retired))
        raise ValueError(f"unknown key {pair.key}{where}{hint}")

    def _check_quotes(self, key: Key, text: str, position: FilePosition, report: ConfReport) -> None:
        """Quotes round several settings would make them one value, and drop all but the first."""
        if key.type is TEXT:  # a reason or a command may hold anything
            return
        for name in _KEY_AFTER_BLANK.findall(text):
            if name in self:
                raise ValueError(f"the quotes after {key.name}= also take in {name}=; put quotes round one value only")
        if len(text) > 1 and text.startswith("'") and text.endswith("'"):
            report.warn(position, f"{key.name}: single quotes are part of the value; write double quotes or none")


def _parse_value(key: Key, text: str, position: FilePosition, report: ConfReport) -> ParsedValue:
    respelt = key.type.respell(text) if key.type.respell else None
    if respelt:
        report.warn(position, f"{key.name}={text} is read as {key.name}={respelt}")
        text = respelt
    try:
        return ParsedValue(key.type.parse(text), text, position)
    except ValueError as error:
        raise ValueError(f"{key.name}: {error}") from None


def _store_value(key: Key, parsed: ParsedValue, values: ParsedValues, report: ConfReport) -> None:
    position = parsed.position
    earlier = values.get(key.name)
    if earlier and key.repeats:
        parsed = parsed._replace(value=earlier.value + parsed.value)
    elif earlier:
        report.drop_findings(earlier.position, key.name)
        if earlier.position != position:
            report.classify(earlier.position, key.name, _REPLACED)
    _classify_value(key, parsed.text, position, report)
    if isinstance(parsed.value, tuple):
        report.count_input(position, _LIST_ITEMS_LIMIT, len(parsed.value))
    if key.excludes in values:
        del values[key.excludes]
        report.warn(position, f"{key.name} replaces {key.excludes}: only one of them can be set")
    values[key.name] = parsed


def _classify_value(key: Key, text: str, position: FilePosition, report: ConfReport) -> None:
    for value, support in key.support_by_value(text):
        if support is UNKNOWN:
            report.count_input(position, _UNKNOWN_VALUES_LIMIT, 1)
            support = loss(UNKNOWN.reason + did_you_mean(value, key.values))
        report.classify(position, key.name, support, value)
