"""The operations that lead to unevaluated arrays, read from `mx.export_to_dot`."""

import io
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx

_OPERATION = re.compile(r'\[label ="([^"]*)".*\n((?:".*\n)*)((?:\{ (?:rank=sink; )?".*\n\d.*\n)+)')
_INPUT = re.compile(r'"(\w+)" ->')
_OUTPUT = re.compile(r'-> "(\w+)"')
_REARRANGING = {
    "Reshape",
    "Flatten",
    "Unflatten",
    "Split",
    "Slice",
    "AsType",
    "Add",
    "Multiply",
    "Divide",
}
_DEEPEST = 64
SOURCE_MARK = "BitwiseInvert"
ALL_SUM = "Sum AllReduce"


class Node(NamedTuple):
    """An operation, with the names of its arrays."""

    kind: str
    inputs: list[str]
    outputs: list[str]


class History:
    """How `arrays` are made. What also leads to `known` is left out, which is most of a step."""

    def __init__(self, arrays: Sequence[mx.array], known: Sequence[mx.array] = ()) -> None:
        # MLX prints a graph depth first. So all that leads to `known` comes before `edge`, and
        # the last node lists the names of the arrays that were asked about.
        edge: Any = mx.depends(mx.array(0), list(known)) if known else mx.array(0)
        last: Any = mx.depends(edge, [*known, *arrays])
        dot = io.StringIO()
        mx.export_to_dot(dot, last)
        text = dot.getvalue()
        first, *names = _INPUT.findall(text, text.rindex("[label"))
        self.names = names[len(known) :]
        found = _OPERATION.findall(text, text.index(f'"{first}"'))
        self.nodes = [
            Node(kind, _INPUT.findall(inputs), _OUTPUT.findall(outputs))
            for kind, inputs, outputs in found[:-1]
        ]
        self.makers = {name: node for node in self.nodes for name in node.outputs}


def mark_source(link: mx.array) -> mx.array:
    """An array after `link`, by which what depends on it is found in a graph, even compiled."""
    return mx.bitwise_invert(link)


def is_summed(array: mx.array) -> bool:
    """Whether `array` is the result of an `all_sum`, at most rearranged and scaled by scalars."""
    dot = io.StringIO()
    mx.export_to_dot(dot, array)
    text = dot.getvalue()

    def maker(name: str) -> tuple[str, list[str]]:
        end = text.rfind(f'-> "{name}"\n')
        found = _OPERATION.match(text, text.rfind("[label", 0, end)) if end >= 0 else None
        return (found[1], _INPUT.findall(found[2])) if found else ("", [])

    # Only a few nodes matter, so they are looked up one by one: the graph is a whole step's.
    last_node = max(0, text.rfind("[label"))
    pending = _OUTPUT.findall(text, last_node)[:1]
    found_a_sum = False
    for _ in range(_DEEPEST):
        if not pending:
            return found_a_sum
        kind, inputs = maker(pending.pop())
        if kind == ALL_SUM:
            found_a_sum = True
        elif kind in _REARRANGING:
            pending += inputs
        elif kind != "Broadcast":  # That is a scalar factor.
            return False
    return False
