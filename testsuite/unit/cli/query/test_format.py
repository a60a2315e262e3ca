"""The three layouts, sizes and sorting, on a table of their own."""

import pytest

from batchyard.cli.common.layouts import ReportLayout, parse_letter_format, parse_named_format, parse_sort_order
from batchyard.cli.scontrol.paragraphs import KeyValueLayout, join_paragraphs
from batchyard.client.errors import Failure
from batchyard.client.views.field import Field, FieldTable, duration_field, sort_rows, unset_field
from batchyard.client.views.resources import SizeFormat
from batchyard.conf.records import Gres
from batchyard.sched.model.tres import sum_tres

TABLE = FieldTable(
    Field("Id", "ID", lambda row: row[0], "i", width=-4),
    Field("Name", "NAME", lambda row: row[1], "j", width=6),
    duration_field("NameLimit", "LIMIT", lambda row: row[2], "l"),
    unset_field("Licenses", "LICENSES", letter="W"),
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
    layout = parse_letter_format(text, TABLE)
    assert (layout.heading(), *layout.lines([ROW])) == (heading, line)


@pytest.mark.parametrize(
    ("text", "line"),
    [("id", "7".ljust(20)), ("ID:.3,name:|,namel:", "  7training|1:30"), ("Name:3;", "tra;")],
)
def test_format_by_names(text, line):
    assert parse_named_format(text, TABLE).lines([ROW]) == [line]


@pytest.mark.parametrize(
    ("parse", "text"),
    [
        (parse_letter_format, "%z"),
        (parse_letter_format, "%i %"),
        (parse_letter_format, "%9999999i"),
        (parse_named_format, "secret"),
        (parse_sort_order, "z"),
    ],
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
    assert [row[0] for row in sort_rows(rows, parse_sort_order(text, TABLE))] == ids


def test_control_characters_cannot_forge_a_line():
    assert parse_letter_format("%j", TABLE).lines([(1, "a\nb\x1b", 0)]) == ["a\\x0ab\\x1b"]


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
    assert list(ReportLayout(names, TABLE, values).lines([ROW])) == lines


def test_key_value_layout_leaves_out_optional_keys_and_spells_durations_in_full():
    layout = KeyValueLayout(TABLE, "Id ?Name", "?Licenses", "Limit=NameLimit Licenses|N/A")
    records = [layout.lines(ROW), layout.lines((8, "", None))]
    assert join_paragraphs(records[:1], one_line=False) == ["Id=7 Name=training\n   Limit=00:01:30 Licenses=N/A\n"]
    assert join_paragraphs(records[1:], one_line=True) == ["Id=8 Limit=UNLIMITED Licenses=N/A"]


@pytest.mark.parametrize(
    ("units", "mib", "text"),
    [
        (SizeFormat(), 0, "0"),
        (SizeFormat(), 1500, "1500M"),
        (SizeFormat(), 1536, "1.50G"),
        (SizeFormat(), 1 << 20, "1T"),
        (SizeFormat(convert=False), 2048, "2048M"),
        (SizeFormat(fixed_unit="G"), 1000, "0.98G"),
        (SizeFormat(fixed_unit="K"), 2, "2048K"),
    ],
)
def test_sizes(units, mib, text):
    assert units.size(mib) == text


def test_a_typed_resource_counts_under_its_name_too():
    counts = sum_tres(4, 2048, 1, [Gres("gpu", "a100", 2), Gres("gpu", "t4")])
    assert SizeFormat().tres(counts) == "cpu=4,mem=2G,node=1,billing=4,gres/gpu=3,gres/gpu:a100=2,gres/gpu:t4=1"
