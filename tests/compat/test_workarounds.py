"""Each of these fails if MLX stops behaving as a workaround needs."""

import io
from copy import copy

import mlx.core as mx
import numpy as np

from sharded_optim.compat import arrays, fanout, history, scheduling, transforms
from tests.support import cluster


def seen_inside(transform, probe):
    seen = []
    transform(lambda x: (seen.append(probe(x)), x)[1])(mx.array(1.0))
    return seen[0]


def test_tracing_is_true_only_inside_a_transform():
    assert not transforms.tracing()
    assert seen_inside(mx.grad, lambda _: transforms.tracing())
    assert seen_inside(mx.compile, lambda _: transforms.tracing())


def test_compiled_inputs_are_told_from_values():
    assert seen_inside(mx.compile, lambda x: transforms.from_compile([x + 1]))
    assert not seen_inside(mx.grad, lambda x: transforms.from_compile([x + 1]))
    assert seen_inside(mx.compile, transforms.value_of) is None
    assert seen_inside(mx.grad, transforms.value_of) == 1.0


def test_compile_rebuilds_a_captured_tuple_on_every_call():
    heard = []
    state = [
        transforms.listening_tuple(lambda a: heard.append(transforms.value_of(a)))([mx.array(0)])
    ]

    def step():
        state[0] = type(state[0])([state[0][0] + 1])

    compiled = mx.compile(step, inputs=state, outputs=state)
    compiled(), compiled()
    assert [value for value in heard if value is not None] == [0, 1, 2]
    assert None in heard


def test_random_key_can_be_put_back():
    key = arrays.random_key()
    assert arrays.random_key() is key
    first = mx.random.normal((3,))
    assert arrays.random_key() is not key
    arrays.set_random_key(key.tolist())
    assert mx.random.normal((3,)).tolist() == first.tolist()


def test_dropping_a_buffer_frees_it():
    array = mx.random.normal((2**18,))
    mx.eval(array)
    mx.synchronize()
    before = mx.get_active_memory()
    arrays.drop_buffer(array)
    assert before - mx.get_active_memory() > 0.99 * 2**20


def test_checkpoint_hands_back_the_same_buffer():
    array = mx.array([1.0, 2.0])
    assert arrays.same_buffer(mx.checkpoint(lambda x: x)(array), array)
    assert not arrays.same_buffer(array * 1, array)


def test_a_row_is_a_view_and_an_integer_index_is_not():
    matrix = mx.arange(12).reshape(3, 4)
    assert scheduling.row(matrix, 1).tolist() == [4, 5, 6, 7]
    assert arrays.same_buffer(scheduling.row(matrix, 1), matrix)
    assert not arrays.same_buffer(matrix[1], matrix)


def test_results_share_a_kernel_only_if_the_last_follows_the_rest():
    def compiled(link):
        def update(apply, weight, moment):
            new = 0.5 * moment + weight
            moment = mx.where(apply, new, moment)
            return moment, mx.where(apply, weight - new, link(apply, weight, [moment]))

        return lambda apply: mx.compile(update)(mx.array(apply), mx.full(2, 3.0), mx.full(2, 4.0))

    def kernels(results):
        graph = io.StringIO()
        mx.export_to_dot(graph, *results)
        return graph.getvalue().count("Compiled")

    fused = compiled(scheduling.in_one_kernel)
    assert kernels(fused(True)) == 1 < kernels(compiled(lambda _, old, __: old)(True))
    assert [result.tolist() for result in fused(True)] == [[5, 5], [-2, -2]]
    assert [result.tolist() for result in fused(False)] == [[4, 4], [3, 3]]


def test_identity_changes_only_with_a_change_in_place():
    array = mx.ones((2, 2)) * 2
    originals, seen = [copy(array)], [arrays.identity(array)]
    mx.eval(array, array + 1, array[0], array.T)
    assert arrays.identity(array) == seen[0]
    array *= 1
    originals.append(copy(array)), seen.append(arrays.identity(array))
    array[0] = 2
    assert len({*seen, arrays.identity(array)}) == 3


def all_sum_is_seen():
    x = mx.ones(2) * 2
    total = mx.distributed.all_sum(x)
    return [history.is_summed(y) for y in (x, total / 2, x / total, x / total.sum())]


def test_an_all_sum_shows_in_the_graph(tmp_path):
    assert cluster.launch(2, all_sum_is_seen, tmp_path) == [[False, True, False, False]] * 2


def test_one_gate_over_many_values_sees_and_replaces_every_cotangent():
    calls = []

    def vjp(primals, cotangents):
        calls.append([c.item() for c in cotangents])
        return [10 * c for c in cotangents]

    def loss(values):
        return sum(i * v for i, v in enumerate(fanout.gate_all(values, vjp)) if not 8 <= i < 16)

    expected = [0 if 8 <= i < 16 else i for i in range(20)]
    assert [g.item() for g in mx.grad(loss)([mx.array(1.0) for _ in range(20)])] == [
        10 * e for e in expected
    ]
    assert calls == [expected]


def test_unstack_keeps_the_order():
    rows = mx.arange(150).reshape(75, 2)
    np.testing.assert_array_equal(mx.stack(fanout.unstack(rows)), rows)
