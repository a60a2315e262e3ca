"""Prints compatibility.md, from the tables of options, fields and keys. Run it with `make docs`."""

import textwrap
from itertools import groupby

from batchyard.cli.batchyard.completion import slurm_commands
from batchyard.cli.scontrol import main, show, update_job
from batchyard.client.views.fields.reference import field_reference
from batchyard.conf.files.reference import file_reference, key_reference

INTRODUCTION = """\
# Compatibility with Slurm 26.05

`make docs` makes this page from the tables that the commands themselves use. Each option and field is one of three
kinds:

| kind | what happens |
|---|---|
| supported | It works as Slurm's manual says, but for the [differences](differences.md). |
| no effect | An option is accepted with a warning. A field prints what Slurm prints when it is not set. |
| refused | It is an error, because the job would run wrongly without it. |

Federation, SPANK, Lua, burst buffers and the C API are not supported. Of Slurm's programs
there are only those below, `slurmctld`, `slurmd` and `sackd`."""


KEYS = """\
Each key, value and file is in one of the [three classes](../admin/configuration.md#what-works) that \
`batchyard check` prints.
`Key=*` stands for the values that are not listed, and `#` for a number."""


def spelt(names):
    return " ".join(f"`{name}`" for name in names)


def spelt_by_key(names):
    """Neighbouring values of one key are one list."""
    lists = []
    for (key, equals), group in groupby(names, key=lambda name: name.partition("=")[:2]):
        lists.append(key + equals + ", ".join(name.partition("=")[2] for name in group))
    return spelt(lists)


def section(title, entries, spell=spelt):
    """Entries are a name, a status and a reason."""
    yield from ("", f"### {title}", "")
    supported = spell(name for name, status, _ in entries if status == "supported")
    if supported:
        yield textwrap.fill(f"Supported: {supported}", 120, break_on_hyphens=False)
    others = sorted((status, why, name) for name, status, why in entries if status != "supported")
    if others:
        yield from ([""] if supported else [])
        yield from ("| entry | kind | why |", "|---|---|---|")
    for (status, why), group in groupby(others, key=lambda entry: entry[:2]):
        names = spell(name for *_, name in group)
        yield f"| {names} | {status} | {why} |"


def option_entry(option):
    status = "refused" if option.refused else "no effect" if option.no_effect else "supported"
    return f"--{option.name}", status, option.refused or option.no_effect


def conf_entry(name, support):
    return name, "supported" if support.level == "works" else support.level, support.reason


def page():
    yield from (INTRODUCTION, "", "## Options")
    for command in slurm_commands():
        yield from section(command.name, sorted(map(option_entry, command.options)))
    refusals = {
        "": main.REFUSED_SUBCOMMANDS,
        "show ": show.REFUSED_ENTITIES,
        "update JobId=N ": update_job.REFUSED_KEYS,
    }
    refused = [(verb + name, "refused", why) for verb, table in refusals.items() for name, why in table.items()]
    yield from section("scontrol's commands", refused)
    yield from ("", "## Fields")
    for command, fields in groupby(field_reference(), key=lambda field: field[0]):
        yield from section(command, [(name, status, "") for _, name, status in fields])
    yield from ("", "## Keys", "", KEYS)
    for (file, opening_key), keys in groupby(key_reference(), key=lambda key: (key.file, key.opening_key)):
        title = f"{file}: {opening_key}" if opening_key else file
        yield from section(title, [conf_entry(key.name, key.support) for key in keys], spelt_by_key)
    files = [conf_entry(name, support) for name, support in file_reference()]
    yield from section("Other files", files, spelt_by_key)


if __name__ == "__main__":
    print("\n".join(page()))
