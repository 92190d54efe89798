"""Judging, from the graph, what a loop has done to the placeholders' gradients.

A placeholder's gradient has the true gradient's norm and nothing else of it. So a loop may sum
them, average them, test them for overflow, and scale them by scalars that see them only through
that norm. All else is refused. What the loop has already evaluated has no graph: there the check
entries of `state/placeholders.py` decide.
"""

import enum
import math
import re

import mlx.core as mx

from ..compat.graph import can_read_graphs, numbers_behind
from ..compat.history import SOURCE_MARK, History, Node
from ..compat.transforms import Arrays, value_of

_RESHAPES = {"Reshape", "Flatten", "Unflatten", "Squeeze", "ExpandDims", "AsType", "Copy"}
_PASSING = _RESHAPES | {"StopGradient", "Contiguous", "Negative", "Sum AllReduce"}
_LINEAR = _PASSING | {"Add", "Subtract", "Multiply", "Divide", "Select", "Sum", "Concatenate"}
_LINEAR |= {"AllGather"}
_SIZE = "a gradient's size, which at these stages is not its parameter's"
# A smaller whole number is more likely to be a loop's own, such as its count of micro-batches.
_LEAST_TELLING_SIZE = 65


class _Is(enum.Enum):
    """What an array is to the true gradients."""

    FREE = enum.auto()  # It has the value that it would have with the plain optimizer.
    GRADIENT = enum.auto()
    JOINED = enum.auto()  # Gradients stacked, or laid end to end.
    SQUARES = enum.auto()
    MAGNITUDE = enum.auto()
    TOTAL = enum.auto()  # A sum of squares.
    NORM = enum.auto()  # Made from such sums and scalars. It is free if it is a scalar itself.
    EQUALS = enum.auto()  # Half of a test for infinity, or else a comparison with no meaning.
    FINITE = enum.auto()
    WEIGHT = enum.auto()
    WRONG = enum.auto()


class Treatment:
    """The verdict on one update, which is reached as this is made.

    `objection` names the first operation that is not known to be right, if there is one.
    """

    def __init__(
        self, placeholders: Arrays, others: Arrays, weights: Arrays, backward: mx.array, mixed: bool
    ) -> None:
        """`others` are the update's other inputs: settings and, if `mixed`, real gradients."""
        history = History([*placeholders, *others, *weights], [backward])
        self._makers = history.makers
        gradients = history.names[: len(placeholders) + len(others)]
        self._roles = dict.fromkeys(history.names[len(gradients) :], _Is.WEIGHT)
        # The arrays through which the placeholders' gradients reach the update.
        self._carriers = set(history.names[: len(placeholders)])
        self._messages: set[str] = set()
        self._mixed = mixed
        self._first_wrong = ""
        self.objection = ""
        # Whether the loop indexes them. MLX does not check, and indices are for the whole tensor.
        self.may_crash = False
        self._trace_back(history.names[: len(placeholders)])
        for node in history.nodes:
            self._follow(node)
        roles = set(map(self._role, gradients))
        if _Is.WEIGHT in roles:
            self.objection = "the values of model.parameters()"
        elif roles - {_Is.FREE, _Is.GRADIENT, _Is.NORM, _Is.TOTAL}:
            self.objection = self._first_wrong or "an elementwise product or test"
        elif _Is.NORM in self._roles.values() and _uses_a_size(placeholders):
            self.objection = _SIZE

    def _role(self, name: str) -> _Is:
        return self._roles.get(name, _Is.FREE)

    def _kind(self, name: str) -> str:
        return self._makers[name].kind if name in self._makers else ""

    def _is_source(self, node: Node) -> bool:
        """Whether backward handed out this node's results: see `mark_source`."""
        return node.kind == "Depends" and self._kind(node.inputs[-1]) == SOURCE_MARK

    def _is_cut(self, node: Node) -> bool:
        """Whether this takes gradients back out of a message of `average_gradients`."""
        if node.kind not in ("Split", "Slice"):
            return False
        message = self._back_through(node.inputs[0], {"Divide", "Multiply", "Sum AllReduce"})
        return self._kind(message) in ("Concatenate", "")

    def _trace_back(self, names: list[str]) -> None:
        """Follow each gradient to its sources, and note those that have been evaluated."""
        pending = list(names)
        while pending:
            name = pending.pop()
            node = self._makers.get(name)
            if node is None:
                self._roles.setdefault(name, _Is.GRADIENT)
                continue
            if self._is_source(node) or node.kind == "Full" or node.kind.startswith("Compiled"):
                continue
            # The first input of a `where` is its condition.
            inputs = node.inputs[1:] if node.kind == "Select" else node.inputs
            if node.kind == "Depends":
                inputs = [inputs[node.outputs.index(name)]]
            elif node.kind == "Concatenate" and self._mixed:
                # Real gradients are the loop's to change, and we cannot tell which these are.
                inputs = [
                    n for n in inputs if self._kind(self._back_through(n, _RESHAPES)) == "Broadcast"
                ]
            elif self._is_cut(node):
                self._messages.update(inputs)
            elif node.kind not in _LINEAR:
                # `g[:, :16] = 0` covers a whole placeholder, and leaves only a broadcast zero.
                self.objection = "an assignment" if node.kind == "Broadcast" else node.kind
                inputs = inputs[:1]
            arrays = [name for name in inputs if self._kind(name) != "Broadcast"] or inputs
            pending += (name for name in arrays if name not in self._carriers)
            self._carriers.update(arrays)

    def _follow(self, node: Node) -> None:
        """Give the node's results their roles."""
        roles = [self._role(name) for name in node.inputs]
        if self._is_source(node):
            results = [_Is.GRADIENT] * len(node.outputs)
        elif (
            self._is_cut(node)
            and node.inputs[0] in self._messages
            and roles[0] not in (_Is.WRONG, _Is.WEIGHT)
        ):
            ours = (name in self._carriers or not self._mixed for name in node.outputs)
            results = [_Is.GRADIENT if one else _Is.FREE for one in ours]
        elif node.kind == "CustomTransforms" or all(role is _Is.FREE for role in roles):
            return  # Weights' placeholders pass through our own gates on their way to the loss.
        elif node.kind == "Depends":
            results = roles
        else:
            results = [self._result(node, roles)] * len(node.outputs)
            if node.kind.startswith(("Scatter", "Gather")):
                self.may_crash = True
            if results[0] is _Is.WRONG:
                self._first_wrong = self._first_wrong or node.kind
        self._roles.update((n, r) for n, r in zip(node.outputs, results) if r is not _Is.FREE)

    def _result(self, node: Node, roles: list[_Is]) -> _Is:
        kind, first = node.kind, roles[0]
        used = set(roles) - {_Is.FREE}
        if _Is.WEIGHT in used:
            return _Is.WEIGHT
        if kind in _PASSING or kind == "Transpose":
            return first
        if used <= {_Is.TOTAL, _Is.NORM}:
            return self._of_norms(node, roles)
        # Any statistic of a gradient is finite when the gradient is, so it may be tested for that.
        if kind == "NotEqual" and node.inputs[0] == node.inputs[1]:
            return _Is.FINITE
        if kind == "Equal" and roles[1] is _Is.FREE:
            return _Is.EQUALS
        used -= {_Is.TOTAL, _Is.NORM}
        if used == {_Is.SQUARES}:
            if kind == "Sum":
                return _Is.TOTAL
            return first if kind in ("Add", "Concatenate") else _Is.WRONG
        if used <= {_Is.EQUALS, _Is.FINITE}:
            if kind in ("And", "Or", "Sum") and first is _Is.FINITE:
                return _Is.FREE
            if kind == "Broadcast" and first is _Is.FINITE:
                return _Is.FREE  # The test of a scalar.
            return _Is.FINITE if kind.startswith(("Logical", "Bitwise")) else _Is.WRONG
        if used == {_Is.MAGNITUDE} and first is _Is.MAGNITUDE and kind in ("Square", "Power"):
            return _Is.SQUARES
        if kind == "Select" and first in (_Is.FREE, _Is.NORM, _Is.EQUALS, _Is.FINITE):
            used -= {first}
            roles = roles[1:]
        return self._of_gradients(node, roles) if used <= {_Is.GRADIENT, _Is.JOINED} else _Is.WRONG

    def _of_norms(self, node: Node, roles: list[_Is]) -> _Is:
        kind, first = node.kind, node.inputs[0]
        if kind == "Sum" and roles[0] is _Is.TOTAL:
            return _Is.TOTAL
        if kind in ("Sum", "Max", "Min", "And", "Or", "Slice"):
            return _Is.WRONG  # A whole norm is a scalar, so these were the norms of rows.
        base = self._back_through(first, {"Squeeze", "Sum", "Power"})
        if kind == "Power" and self._kind(base) == "Abs":
            return _Is.WRONG  # `mx.linalg.norm` of another order than 2.
        # This is a mean of squares, so the constant is one of the wrong size.
        constant = not self._kind(self._back_through(node.inputs[-1], {"Broadcast"}))
        if kind in ("Multiply", "Divide") and roles == [_Is.TOTAL, _Is.FREE] and constant:
            self._first_wrong = self._first_wrong or _SIZE
            return _Is.WRONG
        return _Is.FREE if kind in ("Concatenate", "Broadcast") else _Is.NORM

    def _of_gradients(self, node: Node, roles: list[_Is]) -> _Is:
        kind = node.kind
        role = _Is.JOINED if _Is.JOINED in roles else _Is.GRADIENT
        once = roles.count(_Is.GRADIENT) + roles.count(_Is.JOINED) == 1
        by_scalar = once and roles[0] is role
        factors = {self._back_through(name, _RESHAPES | {"Transpose"}) for name in node.inputs}
        with_itself = len(factors) == 1
        if kind in ("Add", "Subtract", "Select"):
            return role
        if (kind == "Multiply" and once) or (kind == "Divide" and by_scalar):
            return role
        if kind.startswith("Compiled"):
            # A fused kernel's wiring is hidden. It is elementwise, so the check entries see it.
            return _Is.SQUARES if re.search("(Square|Power)$", kind) else role
        if kind == "Square" or (kind == "Power" and by_scalar):
            return _Is.SQUARES
        if kind == "Multiply" and with_itself:
            return _Is.SQUARES
        if kind in ("Concatenate", "AllGather"):
            return _Is.JOINED
        if kind == "Sum" and role is _Is.JOINED:
            return _Is.GRADIENT
        reshaped = all(self._kind(name) in _RESHAPES for name in node.inputs)
        if kind == "Matmul" and with_itself and reshaped:  # A dot product.
            return _Is.TOTAL
        return _Is.MAGNITUDE if kind == "Abs" else _Is.WRONG

    def _back_through(self, name: str, through: set[str]) -> str:
        """The array from which `name` is made, by operations of those kinds alone."""
        while self._kind(name) in through:
            name = self._makers[name].inputs[0]
        return name


def _uses_a_size(gradients: Arrays) -> bool:
    """Whether the loop has brought in a number that can only have come from their sizes.

    Python reads a size without any operation, so only that number shows it.
    """
    if not can_read_graphs():
        return False
    sizes = {gradient.size for gradient in gradients}
    total = sum(gradient.size for gradient in gradients)
    # Backward hands out each gradient behind a `Depends`.
    numbers = set(filter(None, map(value_of, numbers_behind(gradients, before="Depends"))))

    def is_used(number: float) -> bool:
        forms = number, 1 / number
        return any(math.isclose(found, form, rel_tol=1e-6) for found in numbers for form in forms)

    if any(is_used(math.sqrt(n)) for n in {*sizes, total} if math.isqrt(n) ** 2 != n):
        return True
    # One whole number may be a count of the loop's own, such as of tokens.
    used = {size for size in sizes if size > 1 and is_used(size)}
    suspects = used if len(used) >= min(2, len(sizes)) else set()
    suspects |= {total} if is_used(total) else set()
    return any(size % 2 and size >= _LEAST_TELLING_SIZE for size in suspects)
