"""How large some sequences are as one padded batch, and how long that takes beside another."""

import math
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from sharded_lm.compat.vocabulary import table_shape
from sharded_lm.head.twin import backbone_of
from sharded_lm.rows.sequence import Sequence
from sharded_optim.integration import Cluster, plain_class, rounded_up, treats_rows_alone

# As in mlx-lm, a batch is padded to one more than a multiple of this, so that shapes recur.
PAD = 32
# A block has about this many times its width squared in weights that each token uses.
_WEIGHTS_A_BLOCK = 12
# mlx-lm's few shapes are traced once each, so a batch leaves them only to spare this share.
_WORTH_A_SHAPE = 0.1
# On a GPU it must also spare so many tokens of a model this wide or narrower. The host has more
# nodes to queue, and more steps to build, while the GPU is quick with so few.
_PRICE_OF_A_SHAPE, _NARROW = {mx.gpu: 256, mx.cpu: 0}, 1024
# Norms, rotations and the residual stream still work on padding.
_PRICE_OF_A_PLACE = 0.04
# What a pass more costs in tokens: its graph, its kernels' starts, and their smaller products.
_PRICE_OF_A_PASS = {mx.gpu: 256, mx.cpu: 48}
# A CPU computes all the scores, and their softmax is slow.
_PRICE_OF_ATTENTION = {mx.gpu: 1, mx.cpu: 4}


def padded(length: int, limit: int) -> int:
    return min(limit, 1 + PAD * math.ceil(length / PAD))


def shared_inputs(one: Sequence, other: Sequence) -> int:
    """How many tokens they start with alike. A last token is only a target, so it is left out."""
    size = min(len(one), len(other)) - 1
    (differences,) = (one.tokens[:size] != other.tokens[:size]).nonzero()
    return int(differences[0]) if differences.size else size


class Size(NamedTuple):
    """Of a micro-batch. `length` is that of its padded inputs."""

    rows: int = 0
    length: int = 0
    distinct: int = 0
    targets: int = 0

    def plus(self, other: "Size", shared: int) -> "Size":
        distinct = self.distinct + other.distinct - (shared if self.rows else 0)
        length = max(self.length, other.length)
        return Size(self.rows + other.rows, length, distinct, self.targets + other.targets)

    @property
    def places(self) -> int:
        return self.rows * self.length


@dataclass(frozen=True)
class Prices:
    """In the time that one token takes through the blocks. They are rough, and rank layouts."""

    # Whether the model is known to be causal, so that only its distinct tokens need computing.
    spares: bool
    target: float
    # Of a query and a key.
    pair: float
    start: float
    shape: float = 0.0

    @classmethod
    def of(cls, model: Any) -> "Prices":
        backbone = backbone_of(model)
        is_mlx_lms = plain_class(model).__module__.startswith("mlx_lm.")
        spares = is_mlx_lms and backbone is not None and treats_rows_alone(backbone)
        vocabulary, width = table_shape(model) or (0, 1024)
        blocks, device = len(getattr(model, "layers", ())) or 1, mx.default_device().type
        target = vocabulary / (_WEIGHTS_A_BLOCK * width * blocks)
        pair = _PRICE_OF_ATTENTION[device] / (_WEIGHTS_A_BLOCK * width)
        shape = _PRICE_OF_A_SHAPE[device] * min(1, _NARROW / width) ** 2
        return cls(spares, target, pair, _PRICE_OF_A_PASS[device], shape)

    @classmethod
    def agreed(cls, model: Any, cluster: Cluster) -> "Prices":
        """All ranks: rank 0's. Their devices may differ, and they must come to one layout."""
        return cls(**cluster.share("laying out the rows", asdict(cls.of(model)))[0])

    def computed(self, size: Size) -> int:
        """The tokens that go through the blocks' products."""
        return size.distinct if self.spares else size.places

    def is_worth_a_shape(self, size: Size) -> bool:
        """Whether to compute only what is needed of it. Otherwise it keeps mlx-lm's shape."""
        needed = rounded_up(self.computed(size)) + self.target * rounded_up(size.targets)
        whole = size.places * (1 + self.target)
        return whole - needed >= max(_WORTH_A_SHAPE * whole, self.shape)

    def load(self, size: Size) -> int:
        """A pass's memory grows with this: partly with its places, partly with what is computed."""
        return size.places + (self.computed(size) if self.is_worth_a_shape(size) else size.places)

    def work(self, size: Size) -> float:
        padding = size.places * (_PRICE_OF_A_PLACE + self.pair * size.length)
        return self.computed(size) + padding + self.target * min(size.targets, size.distinct)


def histories_of(sequences: list[Sequence], length: int, padding: int, share: bool) -> np.ndarray:
    """A number for each input. If they `share`, inputs with the same history have the same."""
    numbers = np.full((len(sequences), length), padding, np.int32)
    before = None
    for row in sorted(range(len(sequences)), key=lambda row: sequences[row].tokens.tobytes()):
        inputs = len(sequences[row]) - 1
        numbers[row, :inputs] = row * length + np.arange(inputs)
        if share and before is not None:
            shared = shared_inputs(sequences[before], sequences[row])
            numbers[row, :shared] = numbers[before, :shared]
        before = row
    return numbers
