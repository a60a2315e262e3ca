"""Shell completion for Slurm's commands, made from their tables of options."""

from collections.abc import Iterator
from importlib import import_module

from batchyard.cli.common.command import Command
from batchyard.cli.entry import PROGRAMS

_BASH = """\
_batchyard_{name}() {{
    local word=${{COMP_WORDS[COMP_CWORD]}}
    [[ $word == -* ]] && COMPREPLY=($(compgen -W "{words}" -- "$word"))
    [[ $COMPREPLY == *= ]] && compopt -o nospace 2>/dev/null
    return 0
}}
complete -o default -F _batchyard_{name} {name}"""
_OWN_BASH = """\
_batchyard() {{
    ((COMP_CWORD == 1)) && COMPREPLY=($(compgen -W "{words}" -- "${{COMP_WORDS[1]}}"))
    return 0
}}
complete -o default -F _batchyard batchyard"""
_OWN_FISH = "complete -c batchyard -f -n __fish_use_subcommand -a '{words}'"


def slurm_commands() -> list[Command]:
    return [import_module(module).COMMAND for name, module in PROGRAMS.items() if name != "batchyard"]


def script(shell: str, subcommands: list[str]) -> Iterator[str]:
    if shell == "zsh":
        yield "autoload -U +X bashcompinit && bashcompinit"
    yield (_OWN_FISH if shell == "fish" else _OWN_BASH).format(words=" ".join(subcommands))
    for command in slurm_commands():
        options = [option for option in command.options if not option.refused]
        if shell != "fish":
            words = (f"--{option.name}" + "=" * bool(option.requires_value) for option in options)
            yield _BASH.format(name=command.name, words=" ".join(words))
            continue
        for option in options:
            text = option.help.replace("\\", "").replace("'", "\\'")
            flags = "".join(f" -s {letter}" for letter in option.short) + " -r" * bool(option.requires_value)
            yield f"complete -c {command.name} -l {option.name}{flags} -d '{text}'"
