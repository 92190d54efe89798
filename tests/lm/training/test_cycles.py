"""A step frees its weights by itself. Python's collector may not run for a long while."""

import gc

import mlx.core as mx
import mlx.optimizers as optim
import pytest

import sharded_lm
from sharded_lm.training.reports import Reports
from sharded_optim.gather.functional.blueprint import Blueprint
from tests.support import models
from tests.support.parity import trainer_run

WIDTH = 64
A_MATRIX = 4 * WIDTH * WIDTH


def most_bytes_left_to_the_collector(kind, keywords, monkeypatch, folder):
    """By any step of an uncompiled run, where Python holds real arrays."""
    left, stepped = [], Reports.stepped

    def collecting(*arguments):
        mx.synchronize()
        before = mx.get_active_memory()
        gc.collect(1)  # All that the step made is young, since the collector is off.
        left.append(before - mx.get_active_memory())
        stepped(*arguments)

    monkeypatch.setattr(Reports, "stepped", collecting)
    model = models.tuned(models.llama(2, WIDTH), kind)
    args = {"iters": 4, "grad_accumulation_steps": 2, "batch_size": 2, "steps_per_save": 9}
    args |= {"train": sharded_lm.train, "keywords": keywords}
    mx.disable_compile()
    gc.collect()
    gc.disable()
    try:
        trainer_run(model, optim.SGD(0.1), 3, folder, **args)
    finally:
        gc.enable()
    return max(left)


@pytest.mark.parametrize(
    ("kind", "keywords"),
    [
        ("all", {}),
        ("all", {"offload": "all", "lean_state": True}),
        ("all", {"offload": "all", "tile_tokens": 16}),
        ("dora", {"offload": "frozen"}),
        ("qlora", {"offload": "frozen", "tile_tokens": 64}),
    ],
)
def test_no_weight_waits_for_the_collector(kind, keywords, monkeypatch, tmp_path):
    assert most_bytes_left_to_the_collector(kind, keywords, monkeypatch, tmp_path) < A_MATRIX


def test_the_check_notices_a_cycle(monkeypatch, tmp_path):
    def in_a_cycle(blueprint, *given, build=Blueprint.build):
        cycle = [given]
        cycle.append(cycle)
        return build(blueprint, *given)

    monkeypatch.setattr(Blueprint, "build", in_a_cycle)
    keywords = {"offload": "frozen", "tile_tokens": 64}
    assert most_bytes_left_to_the_collector("lora", keywords, monkeypatch, tmp_path) > A_MATRIX
