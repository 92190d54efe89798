"""From the gradients that the trainer hands over to this rank's shards of the true ones."""

from typing import Any

import mlx.core as mx

from ..compat.fanout import all_after, unstack
from ..compat.scheduling import depends
from ..gather.backward import squared_norm
from ..layout.pieces import Tensor
from ..layout.units import Param, flatten
from ..plan.buckets import GRADIENT, Bucket
from ..state.integrity import Harm
from ..state.placeholders import RANK_SPREAD, NormCode, renew_placeholders
from ..state.status import Fault
from ..state.store import Store
from ..state.sync import STEP, UPDATE, StepSync
from .moments import Moments, Shards
from .report import Report
from .settings import Settings
from .treatment import Treatment


def _check_gradients(flat: dict[str, Any], params: dict[str, Param]) -> None:
    """Both are by name."""
    if odd := flat.keys() ^ params.keys():
        name = min(odd)
        raise ValueError(
            f"The gradients {'lack' if name in params else 'include'} {name}, unlike the "
            "parameters that were trainable when the optimizer was wrapped. Pass them all, "
            "as nn.value_and_grad returns them, and freeze parameters before you wrap. For two "
            "optimizers, wrap one mlx.optimizers.MultiOptimizer."
        )
    for name, param in params.items():
        shape = tuple(param.read().shape)
        if tuple(flat[name].shape) != shape:
            raise ValueError(
                f"The gradient of {name} has shape {flat[name].shape}, not {shape}. Take it "
                "with nn.value_and_grad of the wrapped model. Apply a mask or any other whole "
                "tensor in your optimizer's `apply_single` (docs/recipes.md), or use stage=1."
            )


class Update:
    """Makes each update in two moves. Uncompiled at stages 2 and 3, the ranks meet in between.

    `accept` checks what the trainer hands over, and remembers how it was treated. A call then
    applies it, or `discard` drops it.
    """

    def __init__(
        self,
        store: Store,
        moments: Moments,
        code: NormCode,
        sync: StepSync,
        max_grad_norm: float | None,
    ) -> None:
        self.store, self.moments, self.code, self.sync = store, moments, code, sync
        self.comm, self.plan, self.status = store.comm, store.plan, sync.status
        self.max_grad_norm = max_grad_norm
        self._resident = [bucket for bucket in self.plan.trainable if not bucket.proxied]
        # What `accept` has found: that the trainer has averaged the gradients, or done worse.
        self._averaged = False
        self._mistreated = False
        self._settings = Settings(self.plan)

    def __call__(self, gradients: dict[Tensor, mx.array]) -> None:
        """Apply what `accept` returned."""
        # One node in front of the trainer's all_sums gives them one order on every rank.
        if self.plan.stage > 1:
            self.comm.await_sums(list(gradients.values()))
        else:
            self.comm.chain.follow(list(gradients.values()))
        gradients = dict(zip(gradients, all_after(list(gradients.values()), self.comm.chain.tail)))
        shards, samples = self._resident_shards(gradients)
        factors, norm, counted = self._agree(gradients, shards, samples)
        factors = factors / (self.comm.size * self.status.scale)
        # The trainer's mean was over all micro-batches, and is made one over those that count.
        scale = 1 / mx.where(counted > 0, counted, 1.0)
        norm = norm * scale
        apply = self.status.record(norm, counted > 0)
        if self.max_grad_norm is not None:
            scale = scale * mx.minimum(self.max_grad_norm / (norm + 1e-6), 1.0)
        true = {
            bucket: [(shard * scale).astype(bucket.master_dtype) for shard in shards[bucket]]
            for bucket in self._resident
        }
        true |= self.proxied_shards(factors * scale)
        self.discard()
        self.sync.version += 1
        renew_placeholders(self.plan.placeholders, self.code.state["passes"])
        if self.sync.compiling:
            with self.status.integrity.changing(UPDATE, Harm.STATE):
                self.moments.step(true, apply, compiling=True)
            self.sync.announce(STEP)
            return
        # Uncompiled, the verdict can be read before anything changes.
        self.sync.announce(STEP if self.plan.stage == 1 else UPDATE)
        self.sync.check()
        with self.status.integrity.changing(UPDATE, Harm.STATE):
            if apply.item():
                self.moments.step(true, apply, compiling=False)
            self.sync.extend()
        self.store.storage.confirm_update()

    def discard(self) -> None:
        with self.status.integrity.changing("discarding the gradients", Harm.GRADIENTS):
            self.store.discard_gradients()
            self.code.clear()
        self.status.integrity.mend(Harm.GRADIENTS)

    def accept(self, tree: Any) -> dict[Tensor, mx.array]:
        """Check the trainer's gradients, without evaluating them or changing any state."""
        self._settings.check()
        flat = flatten(tree)
        names = dict(self.plan.names())
        _check_gradients(flat, names)
        if self.plan.placeholders and not self.code.pending:
            raise RuntimeError(
                "No backward pass has reached the sharded weights since the last update. Take "
                "gradients with nn.value_and_grad(model, loss), and apply each once; or use "
                "stage=1."
            )
        params = list(dict.fromkeys(names.values()))
        arrays = [flat[param.name] for param in params]
        # If the trainer has averaged them, this rank's shard is a slice and need not travel.
        self._averaged = (
            not self.plan.placeholders
            and self.comm.size > 1
            and self.comm.transport.has_summed(arrays[-1])
        )
        gradients: dict[Tensor, mx.array] = dict(zip(params, arrays))
        if self.plan.placeholders:
            self._judge(gradients)
        return gradients

    def _judge(self, gradients: dict[Tensor, mx.array]) -> None:
        """The verdict travels in the update's report, so that one rank's stops them all."""
        held = (value for inner in self.moments.optimizers for value in inner.state.values())
        settings = [value for value in held if isinstance(value, mx.array)]
        treatment = Treatment(
            [gradients[param] for param in self.plan.placeholders],
            [gradients[param] for bucket in self._resident for param in bucket.params] + settings,
            [p.read() for bucket in self.plan.buckets if bucket.proxied for p in bucket.params],
            self.comm.chain.tail,
            mixed=bool(self._resident),
        )
        cause = treatment.objection
        self._mistreated = bool(cause)
        detail = f"The loop's update depends on {cause}. " if cause else ""
        self.status.details[Fault.TREATMENT] = detail
        if treatment.may_crash and cause:
            self.discard()
            raise self.status.error(Fault.TREATMENT)

    def _resident_shards(
        self, gradients: dict[Tensor, mx.array]
    ) -> tuple[dict[Bucket, Shards], list[mx.array]]:
        """Shards of the mean of the real gradients, and values that must match on all ranks."""
        comm = self.comm
        shards = {}
        samples = []
        for bucket in self._resident:
            if self._averaged or comm.size == 1:
                wholes = [gradients[param] for param in bucket.params]
                widest = max((whole.dtype for whole in wholes), key=lambda dtype: dtype.size)
                shards[bucket] = bucket.layout.pack(gradients, widest, comm.rank)
                # A minimum and a maximum are exact on any machine, and see sparse gradients too.
                for whole in wholes:
                    if whole.size and self._averaged:
                        samples += [mx.min(whole)[None], mx.max(whole)[None]]
            else:
                flats = bucket.layout.pack(gradients, bucket.reduce_dtype)
                shards[bucket] = [comm.reduce_scatter(f, bucket.label) / comm.size for f in flats]
        return shards, samples

    def _agree(
        self, gradients: dict[Tensor, mx.array], shards: dict[Bucket, Shards], samples: Shards
    ) -> tuple[mx.array, mx.array, mx.array]:
        """One collective: the trainer's factors, the norm, the share that counts, and any fault."""
        count = len(self.plan.placeholders)
        factors, norms, mistreated = mx.zeros(0), mx.zeros(0), mx.array(False)
        if count:
            rows, edited = self.code.collect([gradients[p] for p in self.plan.placeholders])
            norms = self.code.norms
            factors, mistreated = self.code.decode(rows)
            mistreated = mistreated | edited | self._mistreated
        squares = [mx.array(0.0), *(squared_norm(s) for held in shards.values() for s in held)]
        reports = Report(
            resident_square=mx.stack(squares).sum(),
            mistreated=mistreated,
            fingerprint=self.status.state["fingerprint"],
            counted=self.status.state["counted"],
            factors=factors,
            samples=mx.concatenate([mx.zeros(0), *(s.astype(mx.float32) for s in samples)]),
        ).exchange(self.comm)

        resident = reports.resident_square.sum()
        factors = reports.factors.mean(axis=0)
        if self.comm.size > 1:
            first = reports.fingerprint[0]
            same = mx.all(reports.fingerprint == first) & (first > 0) & mx.isfinite(first)
            self.status.state["identical"] = same
        if count:
            uneven = mx.abs(reports.factors - factors) > 3 * RANK_SPREAD * mx.abs(factors)
            finite = mx.isfinite(resident + mx.square(norms).sum())
            self.status.flag(
                Fault.TREATMENT, finite & (mx.any(reports.mistreated) | mx.any(uneven))
            )
        if samples:
            first = reports.samples[0]
            apart = mx.abs(reports.samples - first) > 1e-3 * mx.abs(first) + 1e-12
            self.status.flag(Fault.NOT_AVERAGED, mx.isfinite(resident) & mx.any(apart))
        counted = mx.where(mx.all(reports.counted == 1), 1.0, reports.counted.mean())
        return factors, mx.sqrt(resident + mx.square(factors * norms).sum()), counted

    def proxied_shards(self, factors: mx.array) -> dict[Bucket, Shards]:
        """The stored shards of the gradients, each parameter's times its factor."""
        if not self.plan.placeholders:
            return {}
        each: dict[Tensor, mx.array] = dict(zip(self.plan.placeholders, unstack(factors)))
        true: dict[Bucket, Shards] = {}
        for bucket in self.plan.trainable:
            if not bucket.proxied:
                continue
            true[bucket] = []
            for piece, shard in zip(bucket.layout.pieces, self.store.shards(bucket, GRADIENT)):
                if not shard.size:  # No backward pass has reached it.
                    shard = mx.zeros(piece.shard_size(self.comm.rank))
                # Without this, `mx.compile` would keep the norm's float32 copy until now.
                (shard,) = depends([shard], [each[piece.segments[0].tensor]])
                scaled = piece.scale(shard, each, self.comm.rank)
                true[bucket].append(scaled.astype(bucket.master_dtype))
        return true
