"""From `config.json` alone the planner has the tensors that `mlx_lm.convert` writes.

A plan is made from nothing else, so it then equals the plan from the weights. The whole table:
`pytest tests/zoo/test_configs_alone.py -m "slow or not slow"`.
"""

import copy
import json

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten, tree_map_with_path
from mlx_lm import utils

from sharded_lm.compat.dry_run import tensors_from_config
from tests.support.marks import slow
from tests.zoo.configs import CONFIGS, build

BY_DEFAULT = {"llama", "qwen3_5", "deepseek_v3", "gpt_oss", "lfm2_moe"}
# olmo needs a package of its own, and mlx-lm cannot quantize these two in this way.
NAMES = [name for name in CONFIGS if name != "olmo"]
NOT_CONVERTED = {"afm7", "prism_hadamard_qwen35"}


def mixed(path, _):
    return {"group_size": 32, "bits": 8 if "down" in path or "head" in path else 3}


def converted(name, form):
    """As `mlx_lm.convert` makes them, but lazily."""
    model, config = build(name), copy.deepcopy(CONFIGS[name]) | {"torch_dtype": "bfloat16"}
    casts = getattr(model, "cast_predicate", lambda _: True)

    def cast(path, value):
        wanted = casts(path) and mx.issubdtype(value.dtype, mx.floating)
        return value.astype(mx.bfloat16) if wanted else value

    model.update(tree_map_with_path(cast, model.parameters()))
    if form != "dense":
        own = getattr(model, "quant_predicate", None) or (lambda *_: True)

        def narrow(*layer):  # Some ask for groups of 64, which is wider than these models are.
            asked = own(*layer)
            return asked | {"group_size": 32} if isinstance(asked, dict) else asked

        rule = mixed if form == "mixed" else narrow
        model, config = utils.quantize_model(model, config, 32, 4, quant_predicate=rule)
    return dict(tree_flatten(model.parameters())), config


def described(tensors):
    return {name: (value.shape, str(value.dtype)) for name, value in tensors.items()}


@pytest.mark.parametrize("name", [n if n in BY_DEFAULT else slow(n) for n in NAMES])
def test_the_tensors_are_those_of_the_files(name, tmp_path):
    for form in ["dense"] if name in NOT_CONVERTED else ["dense", "quantized", "mixed"]:
        tensors, config = converted(name, form)
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert described(tensors_from_config(tmp_path)) == described(tensors), form
