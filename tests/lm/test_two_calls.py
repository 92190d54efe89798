"""A loss may call its model twice, and a reference too, in about the memory of joined rows."""

import gc
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest

import sharded_optim
from sharded_optim.gather.backward import BackwardPass
from sharded_optim.testing import rehearse
from tests.support import models
from tests.support.marks import slow
from tests.support.parity import wrap


def llama():
    """Its tied embedding is two fifths of it, so a head that is held too long shows."""
    return models.llama(8, 192, vocab=8192)


def logprobs(model, tokens):
    return -nn.losses.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:]).sum(axis=1)


def textbook(model, reference, chosen, rejected):
    policy = logprobs(model, chosen) - logprobs(model, rejected)
    frozen = logprobs(reference, chosen) - logprobs(reference, rejected)
    return -nn.log_sigmoid(0.1 * (policy - frozen)).mean()


def joined(model, reference, chosen, rejected):
    rows = mx.concatenate([chosen, rejected])
    good, bad = mx.split(logprobs(model, rows) - logprobs(reference, rows), 2)
    return -nn.log_sigmoid(0.1 * (good - bad)).mean()


def peak(loss, stage, kind):
    """Of rank 0 of two, or at stage 0 of one plain process."""
    gc.collect()
    mx.synchronize()
    before = mx.get_active_memory()
    with rehearse(2 if stage else 1):
        model, reference = models.tuned(llama(), kind), llama()
        optimizer = wrap(optim.AdamW(1e-5), model, stage)
        reference = sharded_optim.shard(reference) if stage else reference.freeze()
        gradient = nn.value_and_grad(model, partial(loss, model, reference))
        state = [model.state, optimizer.state]

        def step(*rows):
            optimizer.update(model, nn.average_gradients(gradient(*rows)[1]))

        # On a busy machine Metal's queue frees late in some steps, so there the least is taken.
        peaks = []
        for _ in range(4 if mx.default_device() == mx.gpu else 2):
            mx.synchronize()
            mx.reset_peak_memory()
            step(mx.ones((1, 33), mx.int32), mx.full((1, 33), 2))
            mx.eval(state)
            peaks.append(mx.get_peak_memory() - before)
        return min(peaks[1:])


@pytest.mark.long
@pytest.mark.parametrize("kind", ["all", "lora"])
def test_textbook_dpo_takes_about_the_memory_of_joined_rows(kind):
    ours = peak(textbook, 3, kind)
    together, plain = peak(joined, 3, kind), peak(textbook, 0, kind)
    print(f"{kind}: {ours / 1e6:.0f} MB, joined {together / 1e6:.0f}, plain {plain / 1e6:.0f}")
    assert ours <= 1.15 * together and ours < plain


@pytest.mark.long
@pytest.mark.parametrize("kind", [slow("all"), "lora"])
def test_so_it_does_with_an_embedding_of_several_pieces(kind, monkeypatch):
    monkeypatch.setitem(globals(), "llama", lambda: models.llama(6, 256, vocab=49152))
    ours, together = peak(textbook, 3, kind), peak(joined, 3, kind)
    print(f"{kind}: {ours / 1e6:.0f} MB, joined {together / 1e6:.0f}")
    assert ours <= 1.15 * together


@pytest.mark.long
def test_the_check_notices_heads_that_wait_for_the_other_calls(monkeypatch):
    monkeypatch.setattr(BackwardPass, "call_begins", lambda _: None)
    assert peak(textbook, 3, "lora") > 1.15 * peak(joined, 3, "lora")
