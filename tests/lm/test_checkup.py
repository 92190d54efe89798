"""The doctor's checks of the loss and the planner can tell when either is off."""

import re

import mlx.core as mx

from sharded_lm import checkup
from sharded_lm.planning.planner import Planner
from tests.support import textbook

TINY = checkup.Size(vocabulary=2000, width=32, blocks=1, tokens=256)


def test_a_loss_with_a_wrong_gradient_fails(monkeypatch):
    def steeper(*arguments):
        value, count = textbook.loss(*arguments)
        return value + (value - mx.stop_gradient(value)) / 100, count

    monkeypatch.setattr(checkup, "loss", steeper)
    _, verdict, text = checkup.check_loss(TINY)
    assert verdict == "failed" and "by 1.0e-02" in text


def test_a_loss_that_holds_all_its_logits_is_a_warning(monkeypatch):
    monkeypatch.setattr(checkup, "loss", textbook.loss)
    _, verdict, text = checkup.check_loss(TINY)
    assert verdict == "warning" and "0.5 or less was expected" in text


def test_a_plan_that_is_off_is_a_warning_with_both_figures(monkeypatch):
    monkeypatch.setattr(Planner, "peaks", lambda *_: [10**9])
    _, verdict, text = checkup.check_plan(TINY._replace(tokens=32))
    assert verdict == "warning"
    assert re.match(
        r"planned 1.00 GB, and the run peaked at [\d.]+ .B; the plan is off by \+", text
    )
