"""Feature expressions, as in `--constraint="a100&(ib|roce)"`."""

from collections.abc import Collection
from functools import cache, lru_cache
from itertools import accumulate
from typing import TYPE_CHECKING

from batchyard.conf.records import Record

if TYPE_CHECKING:
    from lark import Lark, Token, Tree

MAX_DEPTH = 32


class Constraint(Record, frozen=True):
    """Operands, each with the operator that joins it to all that came before. With none, any node matches."""

    terms: "tuple[tuple[str, str | Constraint], ...]" = ()
    names: frozenset[str] = frozenset()

    def matches(self, features: Collection[str]) -> bool:
        result = True
        for operator, operand in self.terms:
            value = operand in features if isinstance(operand, str) else operand.matches(features)
            result = (result or value) if operator == "|" else (result and value)
        return result


@lru_cache(maxsize=1024)
def parse_constraint(text: str) -> Constraint:
    if not text.strip():
        return Constraint()
    if "*" in text:
        raise ValueError("node counts in a constraint, such as a*2, are not supported")
    if "[" in text or "]" in text:
        raise ValueError("square brackets in a constraint are not supported")
    if max(accumulate((char == "(") - (char == ")") for char in text)) > MAX_DEPTH:
        raise ValueError(f"a constraint nests at most {MAX_DEPTH} parentheses")

    from lark import UnexpectedInput

    try:
        return _build(_parser().parse(text))
    except UnexpectedInput:
        raise ValueError(f"{text!r} is not a constraint: join features with & or |, and pair parentheses") from None


@cache
def _parser() -> "Lark":
    from lark import Lark

    return Lark.open("constraint.lark", rel_to=__file__, parser="lalr", start="expression")


def _build(tree: "Tree[Token]") -> Constraint:
    operators = ["&", *("|" if token == "|" else "&" for token in tree.children[1::2])]
    operands = [str(child) if isinstance(child, str) else _build(child) for child in tree.children[::2]]
    names = (name for operand in operands for name in ([operand] if isinstance(operand, str) else operand.names))
    return Constraint(tuple(zip(operators, operands, strict=True)), frozenset(names))
