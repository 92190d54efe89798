"""What the planner chooses among, and what it hands to a run."""

from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

from sharded_lm.rows.layout import Layout
from sharded_optim.integration import Times


@dataclass(frozen=True)
class SetUp:
    """One way to run a job. They all give the same result."""

    stage: int
    offload: str = "none"
    shares: tuple[float, ...] | None = None
    tile_tokens: int | None = None
    # How many of the longest rows a micro-batch has room for, if fewer than the batch would give.
    micro_batch: int | None = None
    # Whether blocks are computed again in backward. Tiles always are.
    recomputes: bool = False
    # The most micro-batches that go through each block together.
    fold: int = 1

    @classmethod
    def given(cls, args: SimpleNamespace, stage: int) -> "SetUp":
        """The user's options alone, at this stage."""
        if stage == 0:
            return cls(0, recomputes=args.grad_checkpoint)
        shares = tuple(args.shares) if args.shares else None
        tile_tokens = args.tile_tokens if args.tile_tokens and stage > 1 else None
        recomputes = args.grad_checkpoint and not tile_tokens
        return cls(stage, args.offload, shares, tile_tokens, recomputes=recomputes)


@dataclass(frozen=True)
class Choice:
    """A set-up that fits, and what one update of it costs. Lists are by rank."""

    set_up: SetUp
    budgets: list[int]
    peaks: list[int]
    times: Times  # Of the slowest rank.

    # How updates are laid out: the padded inputs of the longest row, how many such rows a
    # micro-batch may have, the ranks' shares of the work, and the passes of a usual update.
    longest: int
    rows: list[int]
    row_shares: list[float]
    passes: int
    may_split: bool
    # The heaviest micro-batch that the plan has met, and the heaviest that would fit.
    loads: list[int]
    most_loads: list[float]
    # Whether smaller passes would take less memory. They may add a float32 sum of the gradients.
    may_shrink: bool

    # So many blocks, times their pass's load, may keep their activations. That takes `kept_bytes`.
    kept_load: float
    kept_bytes: int
    # The blocks that backward reaches, and the frozen ones whose output is kept on the disk.
    graded_blocks: int
    lower_blocks: int
    lower_bytes: int

    # The labels of the buckets that stay gathered.
    kept: list[str]
    kept_units: int
    # By the rank that moves most.
    bytes_sent: int
    bytes_read: int
    bytes_written: int

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Choice":
        shares = fields["set_up"]["shares"]
        set_up = SetUp(**fields["set_up"] | {"shares": shares and tuple(shares)})
        typed: dict[str, Any] = {"set_up": set_up, "times": Times(**fields["times"])}
        return cls(**fields | typed)

    @property
    def peak_bytes(self) -> int:
        return max(self.peaks)

    @property
    def seconds(self) -> float:
        return self.times.total

    @property
    def waiting(self) -> float:
        """The share of its time that an update waits for the link or the disk."""
        return 1 - (self.times.compute + self.times.host) / self.seconds

    def applied_to(self, layout: Layout) -> Layout:
        return replace(
            layout,
            shares=self.row_shares,
            rows=self.rows,
            longest=self.longest,
            most_loads=self.most_loads,
            may_split=self.may_split and layout.may_split,
        )
