"""oci.conf."""

import pytest

from batchyard.conf.files.problems import ConfError
from batchyard.conf.records import OciConf


def test_the_commands_are_kept_as_they_are_written_and_nothing_is_a_loss(site):
    command = "env -i USER=$(whoami) crun --root=/run/user/%U/ run %n.%j -- %@"
    loaded = site(oci=f'RunTimeRun="{command}"\nEnvExclude="^(A|B)="\nRunTimeQuery="crun state"\ncreateenvfile=True\n')
    assert loaded.config.oci == OciConf(run=command, env_exclude="^(A|B)=", create_env_file="true")
    assert not [finding for finding in loaded.findings if finding.support.is_loss]


def test_a_file_that_sets_nothing_counts_as_none(site):
    assert site(oci="# later\n").config.oci is None


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("RunTimeCreate=a", "either RunTimeRun, or both"),
        ("RunTimeRun=a\nRunTimeStart=b", "either RunTimeRun, or both"),
        ("RunTimeRun=a\nEnvExclude=(", "not a regular expression"),
        ("RunTimeRun=a\nEnvExclude=[[:upper:]]", "write a range"),
        ("RunTimeRun=a\nRunTimeKil=b", "did you mean RunTimeKill"),
    ],
)
def test_a_mistake_is_named(site, text, cause):
    with pytest.raises(ConfError, match=cause):
        site(oci=text)
