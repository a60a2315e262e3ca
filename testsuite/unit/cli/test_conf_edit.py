"""Adding lines to a conf file, as `batchyard up --conf` does."""

import pytest

from batchyard.cli.batchyard.conf_edit import has_flag, with_lines


@pytest.mark.parametrize(
    ("text", "lines", "wanted"),
    [
        ("", ["A=1"], "A=1\n"),
        ("# note\n\na = 1  # why\nB=2", ["A=3"], "# note\n\nB=2\nA=3\n"),
        ("A=1 B=2\n#A=5\n", ["A=3"], "A=1 B=2\n#A=5\nA=3\n"),
        ("Prolog=/old\n", ["Prolog=/a", "Prolog=/b"], "Prolog=/a\nProlog=/b\n"),
        ("A=1\r\nB=2\r\n", ["A=3\nC=4"], "B=2\r\nA=3\nC=4\n"),
        ("Include x\nA=1\n", ["Include x"], "A=1\nInclude x\n"),
        (
            "PartitionName=p Nodes=n\n",
            ["PartitionName=q Nodes=m"],
            "PartitionName=p Nodes=n\nPartitionName=q Nodes=m\n",
        ),
        (
            'NodeName=n Reason="a CPUs=1" \\\n  cpus=2  # mine\n',
            ["NodeName=n CPUs=4 Weight=3"],
            'NodeName=n Reason="a CPUs=1" \\\n  CPUs=4 Weight=3  # mine\n',
        ),
        ("A=1\nNodeName=n\n", ["NodeName=DEFAULT CPUs=2"], "A=1\nNodeName=DEFAULT CPUs=2\nNodeName=n\n"),
    ],
)
def test_lines_change_what_they_name_and_a_second_time_nothing(text, lines, wanted):
    assert with_lines(text, lines) == wanted
    assert with_lines(wanted, lines) == wanted


def test_a_flag_in_a_comment_or_of_another_key_is_not_set():
    assert has_flag('key="a,Flag"\n', "Key", "flag")
    assert not has_flag("#Key=flag\nOther=flag\nKey=flags\n", "Key", "flag")
