"""Feature expressions, as in `--constraint="a100&(ib|roce)"`, `[rack1|rack2]` and `[rack1*2&rack2*4]`."""

from collections.abc import Collection
from functools import cache, lru_cache
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from batchyard.conf.records import Record

if TYPE_CHECKING:
    from lark import Lark

MAX_DEPTH = 32
MAX_LENGTH = 4096


class FeatureExpression(Record, frozen=True):
    """Operands, each with the operator that joins it to all that came before. With none, any node matches."""

    terms: "tuple[tuple[str, str | FeatureExpression], ...]" = ()

    def matches(self, features: Collection[str]) -> bool:
        result = True
        for operator, operand in self.terms:
            value = operand in features if isinstance(operand, str) else operand.matches(features)
            result = (result or value) if operator == "|" else (result and value)
        return result


class Constraint(Record, frozen=True):
    """All a job's nodes must match one and the same variant. Each quota must be met by nodes of its own."""

    alternatives: tuple[FeatureExpression, ...] = (FeatureExpression(),)
    node_counts: tuple[tuple[FeatureExpression, int], ...] = ()
    names: frozenset[str] = frozenset()

    def matches(self, features: Collection[str]) -> bool:
        return any(variant.matches(features) for variant in self.alternatives)


@lru_cache(maxsize=1024)
def parse_constraint(text: str) -> Constraint:
    if not text.strip():
        return Constraint()
    if len(text) > MAX_LENGTH:
        raise ValueError(f"a constraint has at most {MAX_LENGTH} characters")
    if max(accumulate((char == "(") - (char == ")") for char in text)) > MAX_DEPTH:
        raise ValueError(f"a constraint nests at most {MAX_DEPTH} parentheses")
    if text.count("[") > 1:
        raise ValueError("a constraint has at most one pair of square brackets")
    from lark import UnexpectedInput

    try:
        tree = _parser().parse(text)
    except UnexpectedInput:
        raise ValueError(f"{text!r} is not a constraint: join features with & or |, and pair parentheses") from None
    names = frozenset(map(str, tree.scan_values(lambda token: getattr(token, "type", "") == "NAME")))
    inside = next((each.children[0] for each in tree.find_data("brackets")), None)
    if "*" in text:
        quotas = _quotas(inside or tree)
        return Constraint((_build(tree, FeatureExpression()) if inside else FeatureExpression(),), quotas, names)
    return Constraint(tuple(_build(tree, choice) for choice in dict.fromkeys(_choices(inside))), (), names)


@cache
def _parser() -> "Lark":
    from lark import Lark

    return Lark.open("constraint.lark", rel_to=__file__, parser="lalr", start="expression")


def _quotas(tree: Any) -> tuple[tuple[FeatureExpression, int], ...]:
    operands = tree.children[::2]
    if "|" in tree.children[1::2] or any(getattr(operand, "data", "") != "counted" for operand in operands):
        raise _misplaced_count()
    quotas = tuple((_build(operand.children[0]), int(operand.children[1])) for operand in operands)
    if not all(count for _, count in quotas):
        raise ValueError("a count of nodes is at least 1")
    return quotas


def _choices(inside: Any) -> list[FeatureExpression]:
    """What may stand for the square brackets."""
    if inside and set(inside.children[1::2]) - {"|"}:
        raise ValueError("in square brackets, join features with |, or give each a count, as in [a*2&b*1]")
    return [_build(operand) for operand in inside.children[::2]] if inside else [FeatureExpression()]


def _build(tree: Any, brackets: FeatureExpression | None = None) -> FeatureExpression:
    if isinstance(tree, str):
        return FeatureExpression((("&", str(tree)),))
    if tree.data == "brackets" and brackets is not None:
        return brackets
    if tree.data != "expression":
        raise _misplaced_count()
    operators = ["&", *("|" if token == "|" else "&" for token in tree.children[1::2])]
    return FeatureExpression(
        tuple(zip(operators, (_build(each, brackets) for each in tree.children[::2]), strict=True))
    )


def _misplaced_count() -> ValueError:
    return ValueError("with node counts, write a*2, or put all the counts in square brackets, as in [a*2&b*1]")
