"""A change in MLX is an error that names what relied on it, and not a wrong result.

Each test changes MLX as a release might, and leaves our own code as it is.
"""

import copy
import functools
import io
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest

from sharded_lm import generate, plan
from sharded_optim import ShardedOptimizer
from sharded_optim.compat import arrays, handles, probes
from sharded_optim.compat.scheduling import paced
from tests.support.models import Net
from tests.support.tiny_model import write_model


def wrap(patch, owner, name, wrapper):
    """`wrapper` takes MLX's own function, and then the arguments."""
    real = getattr(owner, name)
    patch.setattr(owner, name, lambda *args, **keywords: wrapper(real, *args, **keywords))


def eval_has_one_error(patch):
    def evaluate(real, *arrays):
        try:
            real(*arrays)
        except ValueError as error:
            raise RuntimeError(str(error)) from None

    wrap(patch, mx, "eval", evaluate)


def backward_has_no_tracers(patch):
    real = mx.custom_function

    class Function:
        def __init__(self, forward):
            self.inner = real(forward)

        def __call__(self, x):
            return self.inner(x)

        def vjp(self, backward):
            def as_if_untraced(*args):
                with pytest.MonkeyPatch.context() as inside:
                    eval_has_one_error(inside)
                    return backward(*args)

            self.inner.vjp(as_if_untraced)

    patch.setattr(mx, "custom_function", Function)


def vmap_loops_over_values(patch):
    probes.check_mlx()  # The arrays that `tracing` leaks from `vmap` are made first.
    patch.setattr(mx, "vmap", lambda function: lambda rows: mx.stack(list(map(function, rows))))


def compile_leaves_tuples_alone(patch):
    wrap(patch, mx, "compile", lambda real, function, **state: real(function))


def tree_map_makes_plain_tuples(patch):
    patch.setattr(probes, "tree_map", lambda function, tree: tuple(map(function, tree)))


def with_arrays_that(patch, **methods):
    """From Python 3.15 on, `mx.array` itself cannot be patched."""
    changed = {"array": type("array", (mx.array,), methods)}
    patch.setattr(probes, "mx", SimpleNamespace(**vars(mx) | changed))


def assignment_writes_into_the_buffer(patch):
    with_arrays_that(patch, __setitem__=lambda a, key, value: np.asarray(a).put(key, value))


def seeds_are_mixed(patch):
    wrap(patch, mx.random, "seed", lambda real, seed: real(seed ^ 1))


def the_random_state_is_a_copy(patch):
    real = mx.random.state

    class Copies:
        def __getitem__(self, index):
            return copy.copy(real[index])

    patch.setattr(mx.random, "state", Copies())


def slices_copy(patch):
    with_arrays_that(patch, __getitem__=lambda array, key: mx.array.__getitem__(array, key) + 0)


def depends_copies(patch):
    def depends(real, arrays, on):
        result = real(arrays, on)
        return result + 0 if isinstance(result, mx.array) else result

    wrap(patch, mx, "depends", depends)


def export_renames_its_events(patch):
    def export(real, callback, *rest):
        real(lambda event: callback(event | {"type": event["type"].title()}), *rest)

    wrap(patch, mx, "export_function", export)


def dot_is_spaced_otherwise(patch):
    def export(real, file, *arrays):
        real(text := io.StringIO(), *arrays)
        file.write(text.getvalue().replace("label =", "label="))

    wrap(patch, mx, "export_to_dot", export)


def the_handle_moves(patch):
    wrap(patch, handles, "_offset_in", lambda real, array: real(array) + 8)
    patch.setattr(
        handles, "handles_are_known", functools.cache(handles.handles_are_known.__wrapped__)
    )


def renamed(kind, attribute):
    def initialize(real, self, *args, **keywords):
        real(self, *args, **keywords)
        vars(self)[f"{attribute}_renamed"] = vars(self).pop(attribute)

    return lambda patch: wrap(patch, kind, "__init__", initialize)


def numpy_gets_copies(patch):
    patch.setattr(arrays, "np", SimpleNamespace(**vars(np) | {"asarray": np.array}))


def eval_reads_tuples_directly(patch):
    def items(tree):
        return [tuple.__getitem__(t, slice(None)) if isinstance(t, tuple) else t for t in tree]

    wrap(patch, mx, "eval", lambda real, *a: real(*(items(t) if type(t) is list else t for t in a)))


CHANGES = {
    "tracing": eval_has_one_error,
    "in_backward": backward_has_no_tracers,
    "from_compile": vmap_loops_over_values,
    "listening_tuple": compile_leaves_tuples_alone,
    "Unmapped": tree_map_makes_plain_tuples,
    "identity": assignment_writes_into_the_buffer,
    "set_random_key": seeds_are_mixed,
    "random_key": the_random_state_is_a_copy,
    "row": slices_copy,
    "paced": depends_copies,
    "formula": export_renames_its_events,
    "History": dot_is_spaced_otherwise,
    "as_subclass": the_handle_moves,
    "frozen_keys": renamed(nn.Module, "_no_grad"),
    "drops_out": renamed(nn.Dropout, "_p_1"),
    "schedules": renamed(optim.Optimizer, "_schedulers"),
    "settings_of": renamed(optim.Optimizer, "_initialized"),
    "walked_tuple": eval_reads_tuples_directly,
}


def test_every_probe_is_shown_to_fail():
    assert {*CHANGES, "writable"} == {*probes._FOR_TRAINING, *probes._FOR_THE_DISK}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_in_mlx_is_named_when_wrapping(name, monkeypatch, tmp_path):
    model, optimizer = Net(), optim.SGD(0.1)
    CHANGES[name](monkeypatch)
    with pytest.raises(ValueError, match=f"`{name}` relies on. Upgrade sharded-optim"):
        ShardedOptimizer(optimizer, model, offload="all", offload_dir=tmp_path)
    assert type(model) is Net


def test_generate_and_plan_probe_first(monkeypatch, tmp_path):
    flags = ["--model", str(write_model(tmp_path, num_hidden_layers=1))]
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="`writable` relies on"):
        numpy_gets_copies(patch)
        generate.main(flags)
    export_renames_its_events(monkeypatch)
    with pytest.raises(SystemExit, match="`formula` relies on"):
        plan.main([*flags, "--tflops", "1", "--num-layers", "1"])


def test_a_host_that_no_longer_waits_is_noticed(monkeypatch):
    check = probes.check_mlx_waits.__wrapped__
    check()
    # As if joining many parts were one task, and not a task for every ten.
    wrap(monkeypatch, mx, "concatenate", lambda real, parts: real(parts[:2]))
    # However busy the machine is, the host then returns first.
    monkeypatch.setattr(probes, "_SLOW_SUM", 2**25)
    with pytest.raises(ValueError, match="`awaited` relies on"):
        check()


def test_the_probes_draw_no_random_number():
    before = mx.random.state[0].tolist()
    probes.check_mlx()
    assert mx.random.state[0].tolist() == before


def test_pacing_frees_what_made_an_array_before_it_is_used():
    def peak_in_arrays(pace):
        x = out = mx.random.normal((512, 512))
        mx.eval(x)
        for _ in range(30):
            out = pace(out @ x)
        mx.synchronize()
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        mx.eval(out)
        return (mx.get_peak_memory() - before) / x.nbytes

    assert peak_in_arrays(paced) < 4 < 10 < peak_in_arrays(lambda array: array)
