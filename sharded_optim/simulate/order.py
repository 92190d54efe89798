"""The order in which MLX queues a graph's operations."""

from collections import Counter
from collections.abc import Container, Sequence

from ..compat.graph import Operation, Value
from ..compat.scheduling import walk_width


def evaluation_order(
    outputs: Sequence[Value], evaluated: set[Operation] | None = None
) -> list[Operation]:
    """MLX's order: the reverse of a breadth-first walk from the outputs, of limited width.

    It leaves out what is in `evaluated`, and adds the rest to that set.
    """
    root = Operation("", list(outputs))
    width = walk_width()
    skip = evaluated or set()
    # For each operation, how many of its users the walk has yet to reach.
    waiting = Counter(v.producer for op in ancestors(root, skip) for v in op.inputs if v.producer)
    tape = [root]
    done = 0
    # Operations whose inputs, from that index on, were put off because the walk was too wide.
    deferred: list[tuple[Operation, int]] = []
    while done < len(tape) or deferred:
        if done < len(tape):
            operation, start = tape[done], 0
            done += 1
        else:
            operation, start = deferred.pop()
        for index in range(start, len(operation.inputs)):
            producer = operation.inputs[index].producer
            if producer is None or producer in skip:
                continue
            if len(tape) - done >= width:
                deferred.append((operation, index))
                break
            waiting[producer] -= 1
            if not waiting[producer]:
                tape.append(producer)
    order = tape[1:]
    order.reverse()
    if evaluated is not None:
        evaluated.update(order)
    return order


def ancestors(operation: Operation, skip: Container[Operation] = ()) -> set[Operation]:
    """`operation`, and all that must run before it."""
    found, pending = {operation}, [operation]
    while pending:
        for value in pending.pop().inputs:
            if value.producer and value.producer not in found and value.producer not in skip:
                found.add(value.producer)
                pending.append(value.producer)
    return found
