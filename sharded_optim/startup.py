"""From a caller's arguments to a sharded model, with the ranks agreeing at each step."""

from collections.abc import Collection
from typing import Any, TypeVar, Unpack

import mlx.core as mx
from mlx.nn import Module
from mlx.optimizers import SGD, Optimizer

from .compat.handles import MlxChanged
from .compat.loads import computed_from_loads, loads_are_hidden
from .compat.probes import check_mlx, check_mlx_for_the_disk, check_mlx_waits
from .disk.disk import Disk
from .distributed import selftest
from .distributed.backends import Group
from .distributed.cluster import Cluster
from .errors import warn
from .gather.spoiled import spoiled_on_failure
from .layout.partition import Partition
from .layout.units import flatten, survey
from .plan.buckets import LEAN_MOMENTS, Plan, check_trains
from .plan.choice import fit
from .plan.facts import facts_of
from .plan.memory import budget_of, footprint, keep_named, machine_memory, size_text
from .plan.options import OPTIONS, Options, check_options, with_defaults
from .plan.rules import check_optimizer, inner_optimizers
from .sharding.lifecycle import Sharding
from .sharding.owners import check_unwrapped
from .state.integrity import uninterrupted
from .state.storage import Storage

Model = TypeVar("Model", bound=Module)
_WRAPPING = "wrapping the optimizer"
# Metal ends a process whose GPU waits five seconds. This leaves room for a link that slows down.
_LONGEST_GPU_WAIT = 1.0
_MESSAGE_TO_TIME = 2**20
FOR_RUNNING = (
    "offload",
    "offload_dir",
    "memory_budget",
    "compute_dtype",
    "units",
    "timeout",
    "shares",
)


def shard(model: Model, *, group: Group | None = None, **given: Unpack[Options]) -> Model:
    """All ranks: freeze a model that is only run, spread it over the ranks, and return it.

    With `offload="frozen"` each rank reads it from its own disk instead. The other keywords are
    `offload_dir`, `memory_budget`, `compute_dtype`, `units`, `shares` and `timeout`.
    """
    if unknown := given.keys() - FOR_RUNNING:
        raise TypeError(
            f"shard got the keyword {min(unknown)!r}, and takes only {', '.join(FOR_RUNNING)}."
        )
    warn_of_hidden_loads(model)
    start(SGD(0.0), model, group, with_defaults(given), trains=False)
    return model


def start(
    optimizer: Optimizer,
    model: Module,
    group: Group | None,
    options: Options,
    trains: bool = True,
    kept: Collection[str] = (),
) -> Sharding:
    """`kept` has the labels of buckets that a planner has chosen to keep gathered."""
    timeouts = OPTIONS["timeout"]
    # A wrong timeout is reported below, once there is a cluster to report it to.
    timeout = options["timeout"] if timeouts.accepts(options["timeout"]) else timeouts.default
    cluster = Cluster(group, timeout)
    with cluster.together(_WRAPPING):
        _check_types(optimizer, model)
        check_options(options)
        _check_mlx(cluster, options)
        check_unwrapped(model)
        check_optimizer(optimizer)
        if not trains:
            model.freeze()
        params = survey(model, options["units"])
        if trains:
            check_trains(params)
        cluster.comm.share_out(Partition.of(cluster.size, options["shares"]))
        facts = facts_of(options, params, optimizer)
    cluster.agree(_WRAPPING, facts)
    budgets = cluster.share(_WRAPPING, budget_of(options) or machine_memory())
    comm = cluster.comm
    if options["offload"] != "none":
        comm.may_overlap = True  # Even a single rank then has transfers.
    if len(set(cluster.share(_WRAPPING, comm.overlaps))) > 1:
        comm.may_overlap = False
    with cluster.together(_WRAPPING):
        plan = fit(params, optimizer, comm.partition, options, budgets)
        keep_named(plan, kept)
        storage = Disk(plan, cluster, options["offload_dir"]) if plan.offloads else Storage()
        sharding = Sharding(optimizer, model, plan, cluster, options, storage)
    cluster.agree(_WRAPPING, _rules_in_words(plan, optimizer))
    if cluster.size > 1:
        comm.transport.check_values(lambda: selftest.check_collectives(cluster))
        selftest.warn_about_metal(cluster.rank)
        _check_sums_are_short(plan, cluster)
    _remark(plan, cluster.rank, options["stage"] == "auto")
    if options["offload"] == "frozen" and not plan.offloads:
        warn("offload='frozen' has no effect, since no matrix is frozen. Did you mean 'all'?")
    # mlx-lm does the same, but only in its trainer. Without it macOS may page the shards out.
    if limit := mx.device_info().get("max_recommended_working_set_size"):
        mx.set_wired_limit(int(limit))
    with uninterrupted(_WRAPPING), spoiled_on_failure(model, plan.params):
        sharding.start()
    return sharding


def warn_of_hidden_loads(model: Any) -> None:
    """For a model that a caller has loaded. The commands load theirs so that no GPU waits."""
    if not isinstance(model, Module) or not loads_are_hidden():
        return
    if computed_from_loads(list(flatten(model.parameters()).values())):
        warn(
            "The graphs of this MLX release cannot be read, so a GPU that stacks or casts lazy "
            "weights waits for the disk, and Metal may end the process. Load the model inside "
            "`with mx.stream(mx.cpu):`, if you have not."
        )


def _check_mlx(cluster: Cluster, options: Options) -> None:
    check_mlx()
    offloads = options["offload"] != "none"
    if offloads:
        check_mlx_for_the_disk()
    if mx.default_device().type == mx.gpu and (offloads or cluster.size > 1):
        check_mlx_waits()


def _check_sums_are_short(plan: Plan, cluster: Cluster) -> None:
    """All ranks. If the host cannot wait for the trainer's sum of gradients, a GPU has to."""
    resident = sum(p.nbytes for b in plan.trainable if not b.proxied for p in b.params)
    if not resident or plan.stage == 1 or not cluster.comm.overlaps:
        return
    gpu_waits = mx.default_device().type == mx.gpu and not cluster.comm.transport.shows_sums()
    if not any(cluster.share(_WRAPPING, gpu_waits)):
        return
    rate = selftest.link_rate(cluster, _MESSAGE_TO_TIME)
    # A sum goes round the ring twice.
    seconds = 2 * resident * (cluster.size - 1) / cluster.size / rate
    if seconds > _LONGEST_GPU_WAIT:
        raise MlxChanged(
            f"The graphs of this MLX release cannot be read, so a GPU would wait {seconds:.1f} s "
            f"while {size_text(resident)} of gradients cross this link, and Metal may end the "
            "process. A faster link or smaller adapters avoid that"
        )


def _check_types(optimizer: Any, model: Any) -> None:
    if isinstance(getattr(optimizer, "_sharding", None), Sharding):
        raise ValueError("This optimizer is already wrapped. Wrap a new, plain optimizer.")
    if not isinstance(optimizer, Optimizer) or not isinstance(model, Module):
        raise TypeError(
            "ShardedOptimizer takes an mlx.optimizers.Optimizer and then an mlx.nn.Module, not "
            f"{type(optimizer).__name__} and {type(model).__name__}."
        )


def _rules_in_words(plan: Plan, optimizer: Optimizer) -> dict[str, str]:
    order = list(inner_optimizers(optimizer))
    return {
        f"the optimizer for {p.name}": f"number {order.index(b.rule.optimizer)}, by {b.rule.needs}"
        for b in plan.buckets
        for p in b.params
        if b.rule
    }


def _remark(plan: Plan, rank: int, chosen: bool) -> None:
    if plan.float16 and plan.stage == 1:
        warn(
            "Stage 1 cannot scale the loss of a float16 model, so small gradients will underflow. "
            "Use stage 2 or 3, or bfloat16."
        )
    kinds = {type(bucket.rule.optimizer) for bucket in plan.buckets if bucket.rule and bucket.lean}
    for name in sorted(kind.__name__ for kind in kinds - LEAN_MOMENTS.keys()):
        warn(
            f"lean_state shrinks the moments of Adam, AdamW, Lion and SGD only. {name} keeps exact "
            "moments, with 24-bit masters."
        )
    if chosen and rank == 0:
        if plan.partition.even:
            where, budget = "each rank", min(plan.budgets)
        else:
            where, budget = "rank 0", plan.budgets[0]
        print(
            f"sharded-optim: stage {plan.stage} is the first that fits in {size_text(budget)}. It "
            f"takes {size_text(footprint(plan).total)} on {where}, before activations."
        )
