"""Shell completion for Slurm's commands, made from their tables of options."""

from collections.abc import Iterator
from importlib import import_module

from batchyard.cli.common.command import Command
from batchyard.cli.entry import PROGRAMS

_BASH_OPTIONS = """\
_batchyard_{name}() {{
    local word=${{COMP_WORDS[COMP_CWORD]}}
    [[ $word == -* ]] && COMPREPLY=($(compgen -W "{words}" -- "$word"))
    [[ $COMPREPLY == *= ]] && compopt -o nospace 2>/dev/null
    return 0
}}
complete -o default -F _batchyard_{name} {name}"""
_BASH_SUBCOMMANDS = """\
_batchyard() {{
    ((COMP_CWORD == 1)) && COMPREPLY=($(compgen -W "{words}" -- "${{COMP_WORDS[1]}}"))
    return 0
}}
complete -o default -F _batchyard batchyard"""
_FISH_SUBCOMMANDS = "complete -c batchyard -f -n __fish_use_subcommand -a '{words}'"


def slurm_commands() -> list[Command]:
    return [import_module(module).COMMAND for name, module in PROGRAMS.items() if name != "batchyard"]


def completion_script(shell: str, subcommands: list[str]) -> Iterator[str]:
    """`subcommands` are those of `batchyard` itself."""
    if shell == "fish":
        yield from _fish_script(subcommands)
        return
    if shell == "zsh":
        yield "autoload -U +X bashcompinit && bashcompinit"
    yield from _bash_script(subcommands)


def _bash_script(subcommands: list[str]) -> Iterator[str]:
    yield _BASH_SUBCOMMANDS.format(words=" ".join(subcommands))
    for command in slurm_commands():
        options = [option for option in command.options if not option.refused]
        words = [f"--{option.name}=" if option.requires_value else f"--{option.name}" for option in options]
        yield _BASH_OPTIONS.format(name=command.name, words=" ".join(words))


def _fish_script(subcommands: list[str]) -> Iterator[str]:
    yield _FISH_SUBCOMMANDS.format(words=" ".join(subcommands))
    for command in slurm_commands():
        for option in command.options:
            if option.refused:
                continue
            words = [f"complete -c {command.name} -l {option.name}"]
            words += [f"-s {letter}" for letter in option.short]
            if option.requires_value:
                words.append("-r")
            description = option.help.replace("\\", "").replace("'", "\\'")
            yield " ".join([*words, f"-d '{description}'"])
