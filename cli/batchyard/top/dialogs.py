"""The questions that `top` asks: whether to act on a job, and whose jobs to show."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from rich.text import Text
from textual import events, on
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical
from textual.screen import ModalScreen
from textual.widgets import Input, OptionList, Static
from textual.widgets.option_list import Option

from batchyard.cli.batchyard.insight.drawing import safe_text


class ActionChoice(NamedTuple):
    key: str
    label: str
    carry_out: Callable[[], list[str]]  # it blocks, and returns lines that say what it did


class ConfirmationDialog(ModalScreen[ActionChoice | None]):
    """Only the key of a choice takes it, so a stray Enter does no harm."""

    BINDINGS = [Binding("n,escape,q", "dismiss(None)")]

    def __init__(self, question: str, subject: Text, choices: Sequence[ActionChoice]) -> None:
        super().__init__()
        self._question = question
        self._subject = subject
        self._choices = {choice.key: choice for choice in choices}

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog") as box:
            box.border_title = safe_text(self._question)
            yield Static(self._subject, id="subject")
            for key, label in [*((choice.key, choice.label) for choice in self._choices.values()), ("n", "no")]:
                yield Static(Text.assemble((f" {key} ", "bold reverse"), " ", safe_text(label)))

    def on_key(self, event: events.Key) -> None:
        if event.key in self._choices and self.is_current:
            event.stop()
            self.dismiss(self._choices[event.key])


class UserChoice(NamedTuple):
    name: str | None  # None stands for all users


class UserPicker(ModalScreen[UserChoice | None]):
    """A list of users, which typing narrows."""

    BINDINGS = [Binding("escape", "dismiss(None)"), Binding("up", "move(-1)"), Binding("down", "move(1)")]

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__()
        self._names = names
        self._listed: list[UserChoice] = []

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog") as box:
            box.border_title = "Whose jobs?"
            yield Input(placeholder="type a name", compact=True)
            yield OptionList(compact=True)

    def on_mount(self) -> None:
        self.query_one(OptionList).can_focus = False
        self._list_matches("")

    def action_move(self, rows: int) -> None:
        options = self.query_one(OptionList)
        options.highlighted = (options.highlighted or 0) + rows

    @on(Input.Changed)
    def _on_typing(self, event: Input.Changed) -> None:
        self._list_matches(event.value.strip())

    @on(Input.Submitted)
    @on(OptionList.OptionSelected)
    def _on_choice(self) -> None:
        index = self.query_one(OptionList).highlighted
        if index is not None and self.is_current:
            self.dismiss(self._listed[index])

    def _list_matches(self, typed: str) -> None:
        matches = sorted((name for name in self._names if typed in name), key=lambda name: name != typed)
        self._listed = [UserChoice(name) for name in matches]
        if not typed:
            self._listed.insert(0, UserChoice(None))
        options = self.query_one(OptionList)
        options.clear_options()
        options.add_options([Option(safe_text(choice.name or "all users")) for choice in self._listed])
        options.highlighted = 0 if self._listed else None
