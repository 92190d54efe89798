"""How many collectives a step costs, how many bytes, and what each waits for."""

import io
import re
from collections import Counter, defaultdict

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
from mlx_lm.tuner.trainer import default_loss, grad_checkpoint

from sharded_optim import ShardedOptimizer
from sharded_optim.distributed.collectives import Collectives
from sharded_optim.distributed.transport import connect
from sharded_optim.testing import rehearse, run_ranks
from sharded_optim.testing.fake import _FakeGroup
from tests.support import cluster, models

BATCH = ([[1, 2, 3, 4, 5]], [[0, 4]])


def step(model, optimizer):
    _, gradients = nn.value_and_grad(model, default_loss)(model, *map(mx.array, BATCH))
    optimizer.update(model, nn.average_gradients(gradients))


@pytest.fixture
def issued(monkeypatch):
    """(operation, label, result) of each collective that is put on the chain."""
    log = []
    for name in ("gather", "reduce_scatter"):
        real = getattr(Collectives, f"start_{name}")

        def spy(self, array, label, name=name, real=real, **keywords):
            log.append((name, label, real(self, array, label, **keywords)))
            return log[-1][2]

        monkeypatch.setattr(Collectives, f"start_{name}", spy)
    return log


@pytest.mark.parametrize(
    ("stage", "kind", "checkpoint", "gathers", "scatters"),
    [
        (3, "all", None, 2, 1),
        (3, "all", "after wrapping", 2, 1),
        (3, "all", "before wrapping", 2, 1),
        (3, "lora", None, 2, 0),
        (3, "lora", "after wrapping", 2, 0),
        (2, "all", None, 1, 1),
        (2, "all", "after wrapping", 1, 1),
        (2, "lora", None, 0, 0),
    ],
)
def test_a_block_costs_one_gather_one_regather_and_one_reduce_scatter(
    stage, kind, checkpoint, gathers, scatters, issued
):
    with rehearse(4):
        model = models.tuned(models.llama(layers=4), kind)
        if checkpoint == "before wrapping":
            grad_checkpoint(model.layers[0])
        optimizer = ShardedOptimizer(optim.SGD(0.1), model, stage=stage)
        if checkpoint == "after wrapping":
            grad_checkpoint(model.layers[0])
        issued.clear()
        step(model, optimizer)
    counts = Counter((name, label) for name, label, _ in issued if label.endswith("weight"))
    for layer in range(4):
        mine = {key: n for key, n in counts.items() if f"layers.{layer}." in key[1]}
        assert sum(n for (name, _), n in mine.items() if name == "gather") == gathers
        assert sum(n for (name, _), n in mine.items() if name != "gather") == scatters
    if (stage, kind) == (3, "all"):  # The tied embedding is called twice, and never regathered.
        assert counts["gather", "model.embed_tokens.weight"] == 2


@pytest.mark.parametrize(("vocab", "scatters"), [(96, 1), (4000, 2)])
def test_a_tied_embedding_is_reduce_scattered_once_unless_it_is_large(vocab, scatters, issued):
    with rehearse(2):
        model = models.llama(vocab=vocab)
        step(model, ShardedOptimizer(optim.SGD(0.1), model))
    calls = [(name, label) for name, label, _ in issued]
    assert calls.count(("reduce_scatter", "model.embed_tokens.weight")) == scatters


@pytest.mark.parametrize(
    ("backend", "ranks"), [("ring", 2), ("ring", 5), ("mpi", 3), ("jaccl", 4), ("nccl", 4)]
)
def test_reduce_scatter_is_right_and_sends_all_but_one_shard(backend, ranks, monkeypatch):
    sent = Counter()
    collective, send = _FakeGroup.collective, _FakeGroup.send

    def counted_collective(self, name, x):
        share = {"all_gather": ranks, "sum_scatter": 1, "all_sum": 2}[name]
        sent[self.rank()] += x.size * share * (ranks - 1) // ranks
        return collective(self, name, x)

    def counted_send(self, x, dst):
        sent[self.rank()] += x.size
        return send(self, x, dst)

    monkeypatch.setattr(_FakeGroup, "collective", counted_collective)
    monkeypatch.setattr(_FakeGroup, "send", counted_send)

    def rank(group):
        flat = mx.arange(6.0 * ranks) * (group.rank() + 1)
        return Collectives(connect(group, 60)).reduce_scatter(flat, "").tolist()

    shards = run_ranks(ranks, rank, backend=backend)
    weight = ranks * (ranks + 1) / 2
    assert [value for shard in shards for value in shard] == [i * weight for i in range(6 * ranks)]
    assert sent == dict.fromkeys(range(ranks), 6 * (ranks - 1))


def matmuls_before(array):
    """How many matrix products `array` depends on."""
    graph = io.StringIO()
    mx.export_to_dot(graph, array[0] if isinstance(array, list) else array)
    return len(re.findall(r'label ="Matmul"', graph.getvalue()))


@pytest.mark.parametrize("own_stream", [True, False])
def test_transfers_overlap_compute_where_they_have_a_stream_of_their_own(own_stream, issued):
    layers = [nn.Linear(8, 8, bias=False) for _ in range(6)]
    with rehearse(2):
        model = nn.Sequential(*layers)
        ShardedOptimizer(optim.SGD(0.1), model)
        stream = mx.new_stream(mx.cpu) if own_stream else mx.default_stream(mx.cpu)
        with mx.stream(stream):
            issued.clear()
            waits = defaultdict(list)

            def loss(parameters):
                model.update(parameters)
                return model(mx.ones((1, 8))).sum()

            # In a trace, so that no meeting evaluates the graph before we have read it.
            def traced():
                mx.grad(loss)(model.trainable_parameters())
                for name, label, result in issued:
                    waits[name, label].append(matmuls_before(result))

            mx.compile(traced, inputs=model.state, outputs=model.state)()
    forward, backward = waits["gather", "layers.3.weight"]
    # Layers 0 to 2 come before the gather of layer 3. Prefetched, it does not wait for layer 2.
    assert forward == (2 if own_stream else 3)
    # The regather of layer 3 waits for neither of layer 4's two products, nor its reduce-scatter.
    (scatter,) = waits["reduce_scatter", "layers.4.weight"]
    assert (backward < scatter) == own_stream
    # Layer 3's backward runs during layer 4's reduce-scatter.
    order = [(name, label) for name, label, _ in issued]
    later = order.index(("reduce_scatter", "layers.4.weight"))
    assert (order[later - 1] == ("gather", "layers.3.weight")) == own_stream


def long_chain():
    comm = Collectives(connect(mx.distributed.init(), 60)).chain

    def chain(x):
        comm.follow([x])
        for _ in range(40_000):
            comm.follow([])
        return comm.tail

    return mx.compile(chain)(mx.array(1)).item()


@pytest.mark.long
def test_a_large_models_chain_does_not_overflow_the_stack(tmp_path):
    assert cluster.launch(1, long_chain, tmp_path) == [0]
