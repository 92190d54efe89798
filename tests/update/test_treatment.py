"""Whatever a loop does to gradients and weights, it gets the plain result or a refusal."""

import random

import mlx.core as mx
import mlx.optimizers as optim
import pytest
from mlx.utils import tree_map

from sharded_optim.testing import run_ranks
from tests.support import cluster, edits
from tests.support.edits import GRADIENTS, HIDDEN, LINEAR, VISIBLE, WEIGHTS, verdict

SHRUNK = ("parameters", lambda tree, _: tree_map(lambda p: mx.multiply(0.9, p), tree))


def expected(name):
    return "right" if name in LINEAR or name == "put back" else "refused"


@pytest.mark.parametrize("name", GRADIENTS)
def test_edit_of_the_gradients_is_right_or_refused(name):
    def rank(_):
        found = [verdict(3, [("averaged", GRADIENTS[name])])]
        if name not in HIDDEN:
            found.append(verdict(2, [("averaged", GRADIENTS[name])], evaluates=True))
        return set(found)

    assert run_ranks(2, rank) == [{expected(name)}] * 2


@pytest.mark.parametrize("name", WEIGHTS)
@pytest.mark.parametrize("compiled", [False, True])
def test_edit_of_the_weights_is_right_or_refused(name, compiled):
    for place in edits.WEIGHT_PLACES:
        assert verdict(3, [(place, WEIGHTS[name])], compiled=compiled) == expected(name), place


def must_be_right(seed):
    return seed % 3 == 0


def random_loop(seed):
    rng = random.Random(seed)
    chosen, hidden = [], False
    if must_be_right(seed):
        chosen = [("averaged", edit) for edit in rng.sample(list(LINEAR.values()), 3)]
        chosen.append((rng.choice(edits.WEIGHT_PLACES), WEIGHTS["put back"]))
    for _ in range(0 if chosen else rng.randint(1, 3)):
        if rng.random() < 0.75:
            name = rng.choice(list(rng.choice([LINEAR, LINEAR, VISIBLE, HIDDEN])))
            chosen.append((rng.choice(["raw", "averaged", "averaged"]), GRADIENTS[name]))
            hidden |= name in HIDDEN
        else:
            chosen.append((rng.choice(edits.WEIGHT_PLACES), rng.choice(list(WEIGHTS.values()))))
    compiled = rng.random() < 0.4
    evaluates = not compiled and not hidden and rng.random() < 0.4
    return rng.choice([2, 3]), chosen, {"compiled": compiled, "evaluates": evaluates}


def random_loops(seeds):
    results = {}
    for seed in seeds:
        stage, chosen, keywords = random_loop(seed)
        try:
            results[seed] = verdict(stage, chosen, **keywords)
        except AssertionError as error:
            results[seed] = f"wrong: {error}"
    return results


@pytest.mark.parametrize(
    "seeds", [range(15), pytest.param(range(15, 400), marks=pytest.mark.slow)], ids=str
)
def test_random_loops_on_real_ranks_are_right_or_refused(seeds, tmp_path):
    first, second = cluster.launch(2, random_loops, tmp_path, list(seeds), deadline=550)
    assert {seed: why for seed, why in first.items() if why.startswith("wrong")} == {}
    assert first == second
    assert {seed: first[str(seed)] for seed in seeds if must_be_right(seed)} == {
        seed: "right" for seed in seeds if must_be_right(seed)
    }
    assert "refused" in first.values()


def known_cases():
    cases = {
        name: ([("averaged", GRADIENTS[name])], {})
        for name in ("g[:16] = 0", "g[0] = 0", "g[16:] = 0", "largest entry", "trust ratio")
    }
    cases["large weights"] = [("averaged", HIDDEN["large weights only"])], {}
    cases["a vocabulary"] = [("raw", VISIBLE["g[rows] = 0"])], {"rows": 49152}
    far = edits.on_table(lambda g: edits.assigned(g, (slice(None), mx.array([5] * 9))))
    cases["columns"] = [("raw", far)], {}
    cases["clip"] = [("after the update", WEIGHTS["clip"])], {}
    cases["round"] = [("in the loss", WEIGHTS["round"])], {}
    cases["row"] = [("between steps", WEIGHTS["weight[0] = 0"])], {}
    cases["apply_gradients"] = [SHRUNK], {}
    return {
        f"{name} {stage} {compiled}": verdict(stage, chosen, compiled=compiled, **keywords)
        for name, (chosen, keywords) in cases.items()
        for stage, compiled in ((2, False), (3, False), (3, True))
    }


@pytest.mark.slow
def test_known_edits_are_refused_on_real_ranks(tmp_path):
    for results in cluster.launch(2, known_cases, tmp_path):
        assert set(results.values()) == {"refused"}, results


def on_one_rank_only():
    rank = mx.distributed.init().rank()
    edit = [("averaged", HIDDEN["largest entry"] if rank else LINEAR["halve"])]
    return [verdict(3, edit, compiled=compiled) for compiled in (False, True)]


def test_one_ranks_edit_is_refused_on_all(tmp_path):
    assert cluster.launch(2, on_one_rank_only, tmp_path) == [["refused"] * 2] * 2


def test_a_compiled_helper_may_clip():
    clip = mx.compile(lambda tree: optim.clip_grad_norm(tree, 0.05)[0])
    assert verdict(3, [("averaged", lambda tree, _: clip(tree))]) == "right"


def test_the_refusal_names_the_operation():
    loop = edits.EditedLoop(3, [("averaged", HIDDEN["largest entry"])])
    with pytest.raises(RuntimeError, match=r"depends on Max\..*apply_single"):
        loop.run()


def test_a_learning_rate_from_the_largest_entry_is_refused():
    def set_rate(tree, _):
        loop.optimizer.learning_rate = 0.1 / mx.abs(tree["embed"]["weight"]).max()
        return tree

    loop = edits.EditedLoop(3, [("averaged", set_rate)])
    with pytest.raises(RuntimeError, match="depends on Max"):
        loop.run()


def test_kept_placeholders_outlast_a_look_at_the_weights():
    loop = edits.EditedLoop(3)
    kept = loop.model.trainable_parameters()
    with loop.optimizer.gathered():
        pass
    assert loop.model.update(kept) is loop.model
    with loop.optimizer.gathered():
        loop.model.embed.weight[0] = 0
    with pytest.raises(ValueError, match="only its placeholder"):
        loop.model.update(kept)
