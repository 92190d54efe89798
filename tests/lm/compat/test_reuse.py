"""A change in mlx-lm is an error that names it."""

import mlx.optimizers as optim
import pytest
from mlx_lm import lora, utils
from mlx_lm.tuner import trainer

from sharded_lm.compat import hub
from sharded_lm.compat.reuse import rebound
from sharded_optim import ShardedOptimizer
from tests.support.models import Net


def test_a_helper_that_mlx_lm_no_longer_calls_is_not_replaced_in_vain():
    with pytest.raises(ValueError, match=r"train_model no longer uses `fit`\. Upgrade"):
        rebound(lora.train_model, fit=print)


def test_a_renamed_download_is_named(monkeypatch):
    monkeypatch.delattr(utils, "_download")
    with pytest.raises(ValueError, match="utils has no `_download`"):
        hub.folder_of("owner/name")


def test_a_served_trainer_that_saves_another_way_is_refused():
    names = {"__name__": trainer.__name__}
    exec("def train(optimizer, args): return optimizer.state, args.save_interval", names)
    with pytest.raises(RuntimeError, match="saves in a way that we do not know"):
        names["train"](ShardedOptimizer(optim.SGD(0.1), Net()), trainer.TrainingArgs())
