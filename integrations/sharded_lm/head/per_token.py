"""A value for each token, from chunks of logits, for losses of one's own.

What later arithmetic makes of a value is known only in backward. So that computes each chunk's
logits again.
"""

from collections.abc import Callable, Sequence

import mlx.core as mx
from mlx.nn import Module

from sharded_lm.compat.softmax import logsumexp, softmax
from sharded_lm.head.batch import MicroBatch, through_together
from sharded_lm.head.chunks import Chunks, cross_entropy, joined, without_underflow
from sharded_lm.head.split import Splitter, tell
from sharded_lm.head.twin import Head
from sharded_optim.integration import as_call_of, depends, tracing, with_vjp

# From the logits of some tokens, and those tokens' part of each column: a float32 value for each.
Function = Callable[..., mx.array]

_UNSEEN = "its head holds an object that may change unseen"


def token_logprobs(model: Module, tokens: mx.array) -> mx.array:
    """For `[B, L]` tokens, the `[B, L - 1]` log-probabilities of each next token, in float32.

    They are differentiable, and all the logits are never held. For a model where it cannot be sure
    that this gives the same result, it warns once and holds them.
    """
    _check("token_logprobs", tokens, least=2)
    batch = MicroBatch.of(tokens, mx.ones(tokens.shape, mx.bool_))
    return target_logprobs(model, [batch])[0].reshape(batch.inputs.shape)


def target_logprobs(model: Module, batches: Sequence[MicroBatch]) -> list[mx.array]:
    """For each batch, the log-probabilities of its `targets`."""

    def logprobs(logits: mx.array, targets: mx.array) -> mx.array:
        return -cross_entropy(logits, targets, mx.float32)

    return _per_token(model, batches, logprobs, [[batch.targets[None]] for batch in batches])


def token_kl(teacher: Module, student: Module, inputs: mx.array) -> mx.array:
    """For `[B, L]` inputs, the `[B, L]` divergences KL(teacher ‖ student), in float32.

    Each is `sum(p * (log p - log q))`, with the teacher's probabilities p of the next token and the
    student's q. Only the student gets a gradient. Neither model's logits are ever all held.
    """
    _check("token_kl", inputs, least=1)
    column, logits_of = _frozen_logits(teacher, inputs)

    def divergence(logits: mx.array, own: mx.array, inputs: mx.array) -> mx.array:
        # After the student's, or MLX might compute all the teacher's chunks first.
        return _kl(logits_of(depends([own], [logits])[0], inputs), logits)

    batch = MicroBatch(inputs, None, inputs.reshape(-1), mx.ones(inputs.size))
    columns = [batch.at_targets(column), batch.at_targets(inputs)]
    return _per_token(student, [batch], divergence, [columns], models=2)[0].reshape(inputs.shape)


def _check(name: str, tokens: mx.array, least: int) -> None:
    are_ids = isinstance(tokens, mx.array) and mx.issubdtype(tokens.dtype, mx.integer)
    if not (are_ids and tokens.ndim == 2 and tokens.shape[0] and tokens.shape[1] >= least):
        found = type(tokens).__name__
        if isinstance(tokens, mx.array):
            found = f"{tokens.dtype} of shape {tokens.shape}"
        raise ValueError(
            f"{name} takes an mx.array of token ids, of shape [rows, length] with a length of "
            f"{least} or more, not {found}. For one row, pass mx.array([ids])."
        )


def _frozen_logits(
    model: Module, inputs: mx.array
) -> tuple[mx.array, Callable[[mx.array, mx.array], mx.array]]:
    """A column, and the function that gives the logits from a chunk of it and of the inputs."""
    split = Splitter(model)
    # In a list of ours, since a float16 model's call converts all the arrays that it returns.
    found: list[Head | mx.array] = []
    if split.possible:
        as_call_of(model, lambda: found.append(split(inputs)))
    head = found[0] if found else model(inputs)
    if not isinstance(head, Head):
        return mx.stop_gradient(head), lambda logits, _: logits
    if not split.repeatable:
        tell(model, _UNSEEN)
        return mx.stop_gradient(head.logits), lambda logits, _: logits
    weights = {place: mx.stop_gradient(weight) for place, weight in head.weights.items()}

    def logits_of(hidden: mx.array, inputs: mx.array) -> mx.array:
        logits: mx.array = head(hidden, inputs, weights)
        return logits

    return mx.stop_gradient(head.hidden), logits_of


def _kl(teachers: mx.array, students: mx.array) -> mx.array:
    """From both models' logits."""
    if teachers.shape[-1] != students.shape[-1]:
        raise ValueError(
            f"The teacher has {teachers.shape[-1]:,} logits for each token and the student "
            f"{students.shape[-1]:,}. token_kl needs models with the same vocabulary."
        )

    def vjp(primals: Sequence[mx.array], cotangents: Sequence[mx.array]) -> list[mx.array]:
        # In float32, because the two are nearly equal once the student has learned.
        q, p = (softmax(logits.astype(mx.float32)) for logits in primals)
        to_students = (q - p) * cotangents[0][..., None]
        return [to_students.astype(primals[0].dtype), mx.zeros_like(primals[1])]

    log_p, log_q = _log_softmax(teachers), _log_softmax(students)
    p = mx.exp(log_p)
    # A token that the teacher rules out has no part in it, though its logarithm is infinite.
    each = mx.where(p > 0, p * (log_p - log_q), p).sum(axis=-1)
    return with_vjp([without_underflow(students), mx.stop_gradient(teachers)], [each], vjp)[0]


def _log_softmax(logits: mx.array) -> mx.array:
    wide = logits.astype(mx.float32)
    return wide - logsumexp(wide)


def _per_token(
    model: Module,
    batches: Sequence[MicroBatch],
    function: Function,
    columns: Sequence[Sequence[mx.array]],
    models: int = 1,
) -> list[mx.array]:
    """For each batch and its columns, a value at each of its targets."""
    split = Splitter(model)

    def values(head: Head | mx.array, batch: MicroBatch, own: Sequence[mx.array]) -> mx.array:
        if isinstance(head, Head) and tracing() and not split.repeatable:
            tell(model, _UNSEEN)
            head = head.logits
        if not isinstance(head, Head):
            return function(batch.at_targets(head), *own)[0]
        whole, inputs = batch.at_targets(head.hidden), batch.at_targets(batch.inputs)
        return _in_chunks(head, whole, inputs, function, own, models)[0]

    def run() -> list[mx.array]:
        return list(map(values, through_together(model, batches, split), batches, columns))

    if not split.possible:
        return [values(batch.through(model), batch, own) for batch, own in zip(batches, columns)]
    found: list[mx.array] = as_call_of(model, run)
    return found


def _in_chunks(
    head: Head,
    whole: mx.array,
    inputs: mx.array,
    function: Function,
    columns: Sequence[mx.array],
    models: int,
) -> mx.array:
    def of_logits(parts: Sequence[mx.array]) -> Callable[[mx.array], mx.array]:
        return lambda logits: function(logits, *parts)

    chunks = Chunks(head, inputs.size, models)
    parts = [
        chunks.value(of_logits(rest), hidden, own)
        for hidden, own, *rest in chunks.cut(whole, inputs, *columns)
    ]
    values = joined(parts, inputs.size)
    if not tracing():
        return values
    places = list(dict.fromkeys([*head.trainable, *head.multiplied]))

    def vjp(primals: Sequence[mx.array], cotangents: Sequence[mx.array]) -> list[mx.array]:
        again, to_hidden = Chunks(head, inputs.size, models), []
        again.wait_for(cotangents[0])
        for hidden, own, *rest, cotangent in again.cut(primals[0], inputs, *columns, *cotangents):
            _, part = again.value_and_gradient(of_logits(rest), hidden, own, cotangent)
            to_hidden.append(part)
        gradients = [joined(to_hidden, inputs.size)]
        for place, weight in zip(places, primals[1:]):
            gradients.append(again.to_weights.get(place, mx.zeros_like(weight)))
        return [gradient.astype(primal.dtype) for gradient, primal in zip(gradients, primals)]

    return with_vjp([whole, *(head.weights[place] for place in places)], [values], vjp)[0]
