"""Feature expressions, the values of --constraint and --prefer. The grammar is in constraint.lark.

    a100&(ib|roce)       every node has these features
    [rack1|rack2]        all nodes are in rack1, or all are in rack2: two alternatives
    [rack1*2&rack2*4]    at least two nodes are in rack1, and four others in rack2: two node counts

lark is imported only when there is an expression to parse, since every job command imports this module.
"""

from collections.abc import Collection
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from batchyard.conf.records import Record

if TYPE_CHECKING:
    from lark import Lark

MAX_DEPTH = 32
MAX_LENGTH = 4096

_MISPLACED_COUNT = "with node counts, write a*2, or put all the counts in square brackets, as in [a*2&b*1]"


class FeatureExpression(Record, frozen=True):
    """Operands, each with the operator that joins it to all that came before. With none, any node matches."""

    terms: "tuple[tuple[str, str | FeatureExpression], ...]" = ()

    def matches(self, features: Collection[str]) -> bool:
        result = True
        for operator, operand in self.terms:
            value = operand in features if isinstance(operand, str) else operand.matches(features)
            result = (result or value) if operator == "|" else (result and value)
        return result


_ANY_NODE = FeatureExpression()


class Constraint(Record, frozen=True):
    """All a job's nodes must match one and the same alternative. Each node count must be met by nodes of its own."""

    alternatives: tuple[FeatureExpression, ...] = (_ANY_NODE,)
    node_counts: tuple[tuple[FeatureExpression, int], ...] = ()
    names: frozenset[str] = frozenset()  # all the features that it mentions

    def matches(self, features: Collection[str]) -> bool:
        return any(alternative.matches(features) for alternative in self.alternatives)


@lru_cache(maxsize=1024)
def parse_constraint(text: str) -> Constraint:
    if not text.strip():
        return Constraint()
    _check_size(text)
    from lark import UnexpectedInput

    try:
        tree = _parser().parse(text)
    except UnexpectedInput:
        raise ValueError(f"{text!r} is not a constraint: join features with & or |, and pair parentheses") from None
    names = frozenset(map(str, tree.scan_values(lambda token: getattr(token, "type", "") == "NAME")))
    bracketed = next((brackets.children[0] for brackets in tree.find_data("brackets")), None)

    if "*" in text:
        node_counts = _node_counts(bracketed or tree)
        # What stands outside the brackets holds for every node.
        for_all_nodes = _to_expression(tree, in_place_of_brackets=_ANY_NODE) if bracketed else _ANY_NODE
        return Constraint((for_all_nodes,), node_counts, names)
    if not bracketed:
        return Constraint((_to_expression(tree),), (), names)
    choices = dict.fromkeys(_bracketed_choices(bracketed))
    return Constraint(tuple(_to_expression(tree, in_place_of_brackets=choice) for choice in choices), (), names)


def _check_size(text: str) -> None:
    if len(text) > MAX_LENGTH:
        raise ValueError(f"a constraint has at most {MAX_LENGTH} characters")
    depth = 0
    for char in text:
        if char == "(":
            depth += 1
        elif char == ")":
            depth -= 1
        if depth > MAX_DEPTH:
            raise ValueError(f"a constraint nests at most {MAX_DEPTH} parentheses")
    if text.count("[") > 1:
        raise ValueError("a constraint has at most one pair of square brackets")


@cache
def _parser() -> "Lark":
    from lark import Lark

    return Lark.open("constraint.lark", rel_to=__file__, parser="lalr", start="expression")


def _operands(expression: Any) -> list[Any]:
    """In the tree of an expression, operands and operators alternate."""
    return list(expression.children[::2])


def _operators(expression: Any) -> list[str]:
    return list(expression.children[1::2])


def _node_counts(expression: Any) -> tuple[tuple[FeatureExpression, int], ...]:
    operands = _operands(expression)
    if "|" in _operators(expression) or any(getattr(operand, "data", "") != "counted" for operand in operands):
        raise ValueError(_MISPLACED_COUNT)
    node_counts = []
    for operand in operands:
        features, count = operand.children
        node_counts.append((_to_expression(features), int(count)))
    if not all(count for _, count in node_counts):
        raise ValueError("a count of nodes is at least 1")
    return tuple(node_counts)


def _bracketed_choices(bracketed: Any) -> list[FeatureExpression]:
    """What may stand in place of the square brackets."""
    if any(operator != "|" for operator in _operators(bracketed)):
        raise ValueError("in square brackets, join features with |, or give each a count, as in [a*2&b*1]")
    return [_to_expression(operand) for operand in _operands(bracketed)]


def _to_expression(tree: Any, in_place_of_brackets: FeatureExpression | None = None) -> FeatureExpression:
    if isinstance(tree, str):  # a feature's name
        return FeatureExpression((("&", str(tree)),))
    if tree.data == "brackets" and in_place_of_brackets is not None:
        return in_place_of_brackets
    if tree.data != "expression":
        raise ValueError(_MISPLACED_COUNT)
    operators = ["&"] + ["|" if operator == "|" else "&" for operator in _operators(tree)]  # a comma means &
    operands = [_to_expression(operand, in_place_of_brackets) for operand in _operands(tree)]
    return FeatureExpression(tuple(zip(operators, operands, strict=True)))
