"""`memory_budget` takes in Python what its flag takes."""

import mlx.optimizers as optim
import pytest

from sharded_lm.inputs.options import parse
from sharded_optim import ShardedOptimizer, shard
from tests.support import models


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [("1GB", 10**9), (" 1.5 GiB", 3 * 2**29), ("800m", 8 * 10**8), ("2e9", 2 * 10**9)],
)
def test_a_budget_may_be_text(text, nbytes):
    optimizer = ShardedOptimizer(optim.SGD(0.1), models.Net(), memory_budget=text)
    assert list(optimizer._sharding.plan.budgets) == [nbytes]
    assert parse(["--memory-budget", text]).memory_budget == nbytes


@pytest.mark.parametrize("text", ["", "lots", "0GB", "-1GB", "1,5GB", "1 Gbit", "1e999GB"])
def test_other_text_is_refused_with_an_example(text):
    with pytest.raises(ValueError, match=f"memory_budget must be .*{text!r}.*such as 24GB"):
        shard(models.Net(), memory_budget=text)
