"""The three layouts, sizes and sorting, on a table of their own."""

import pytest

from batchyard.cli.console import Failure
from batchyard.cli.query.format.block import Block, paragraphs
from batchyard.cli.query.format.columns import by_letters, by_names, parse_order
from batchyard.cli.query.format.field import Field, Table, absent, sort_rows, span
from batchyard.cli.query.format.report import Report
from batchyard.cli.query.format.units import Units, tres
from batchyard.conf.records import Gres

TABLE = Table(
    Field("Id", "ID", lambda row: row[0], "i", width=-4),
    Field("Name", "NAME", lambda row: row[1], "j", width=6),
    span("NameLimit", "LIMIT", lambda row: row[2], "l"),
    absent("Licenses", "LICENSES", letter="W"),
    Field("Secret", "", lambda row: "s"),
)
ROW = (7, "training", 90)


@pytest.mark.parametrize(
    ("text", "heading", "line"),
    [
        ("%i %j", "ID NAME", "7 training"),
        ("%.4i|%5j|", "  ID|NAME |", "   7|train|"),
        ("{%i} 5%% %l", "{ID} 5% LIMIT", "{7} 5% 1:30"),
        ("%all", "ID|NAME|LIMIT|LICENSES", "7|training|1:30|(null)"),
        ("plain", "plain", "plain"),
    ],
)
def test_format_by_letters(text, heading, line):
    layout = by_letters(text, TABLE)
    assert (layout.heading(), *layout.lines([ROW])) == (heading, line)


@pytest.mark.parametrize(
    ("text", "line"),
    [("id", "7".ljust(20)), ("ID:.3,name:|,namel:", "  7training|1:30"), ("Name:3;", "tra;")],
)
def test_format_by_names(text, line):
    assert by_names(text, TABLE).lines([ROW]) == [line]


@pytest.mark.parametrize(
    ("parse", "text"),
    [(by_letters, "%z"), (by_letters, "%i %"), (by_letters, "%9999999i"), (by_names, "secret"), (parse_order, "z")],
)
def test_a_bad_format_is_one_line(parse, text):
    with pytest.raises(Failure, match="Invalid"):
        parse(text, TABLE)


@pytest.mark.parametrize(
    ("text", "ids"),
    [("i", [2, 9, 10]), ("-i", [10, 9, 2]), ("j,-i", [10, 2, 9]), ("l", [9, 10, 2]), ("-name", [9, 10, 2])],
)
def test_sorting_is_by_value_with_the_unset_last(text, ids):
    rows = [(10, "a", 600), (2, "a", None), (9, "b", 70)]
    assert [row[0] for row in sort_rows(rows, parse_order(text, TABLE))] == ids


def test_control_characters_cannot_forge_a_line():
    assert by_letters("%j", TABLE).lines([(1, "a\nb\x1b", 0)]) == ["a\\x0ab\\x1b"]


@pytest.mark.parametrize(
    ("names", "values", "lines"),
    [
        (["id", "name"], {}, ["ID     NAME ", "---- ------ ", "7    train+ "]),
        (["name%-9", "i%2"], {"noheader": 1}, ["training   7 "]),
        (["id", "name%2"], {"parsable": 1}, ["ID|NAME|", "7|training|"]),
        (["id", "name"], {"parsable2": 1, "delimiter": ";;"}, ["ID;;NAME", "7;;training"]),
    ],
)
def test_report(names, values, lines):
    assert list(Report(names, TABLE, values).lines([ROW])) == lines


def test_block_leaves_out_optional_keys_and_spells_durations_in_full():
    block = Block(TABLE, "Id ?Name", "?Licenses", "Limit=NameLimit Licenses|N/A")
    records = [block.lines(ROW), block.lines((8, "", None))]
    assert paragraphs(records[:1], one_line=False) == ["Id=7 Name=training\n   Limit=00:01:30 Licenses=N/A\n"]
    assert paragraphs(records[1:], one_line=True) == ["Id=8 Limit=UNLIMITED Licenses=N/A"]


@pytest.mark.parametrize(
    ("units", "mib", "text"),
    [
        (Units(), 0, "0"),
        (Units(), 1500, "1500M"),
        (Units(), 1536, "1.50G"),
        (Units(), 1 << 20, "1T"),
        (Units(convert=False), 2048, "2048M"),
        (Units(fixed="G"), 1000, "0.98G"),
        (Units(fixed="K"), 2, "2048K"),
    ],
)
def test_sizes(units, mib, text):
    assert units.size(mib) == text


def test_a_typed_resource_counts_under_its_name_too():
    counts = tres(4, 2048, 1, [Gres("gpu", "a100", 2), Gres("gpu", "t4")])
    assert Units().tres(counts) == "cpu=4,mem=2G,node=1,billing=4,gres/gpu=3,gres/gpu:a100=2,gres/gpu:t4=1"
