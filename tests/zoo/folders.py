"""The zoo's models as folders that mlx-lm and the commands load."""

import copy
import json

import mlx.core as mx
from mlx_lm import utils
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.zoo.configs import CONFIGS, VOCAB_SIZE, build

# The tokenizer's loader checks the config as well, and reads keys that mlx-lm does not.
_FOR_TRANSFORMERS = {
    "exaone4": {"layer_types": ["sliding_attention", "full_attention"]},
    "granitemoehybrid": {"mamba_expand": 1},
    "mamba2": {"expand": 1},
}


def write_zoo_model(folder, name, dtype="float32", bits=None, template=None):
    """Writes the architecture `name` into `folder`, and returns the model.

    With `bits`, the layers that `mlx_lm.convert` would quantize are quantized. The tokenizer reads
    each of the words w0 to w63 as one token.
    """
    model, config = build(name), copy.deepcopy(CONFIGS[name]) | _FOR_TRANSFORMERS.get(name, {})
    model.set_dtype(getattr(mx, dtype))
    if bits:
        # Some ask for groups of 64 in a few layers, which is wider than these models are.
        asked = getattr(model, "quant_predicate", None) or (lambda *_: True)
        model, config = utils.quantize_model(
            model, config, 32, bits, quant_predicate=lambda *layer: bool(asked(*layer))
        )
    utils.save_model(folder, model)
    (folder / "config.json").write_text(json.dumps(config))
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCAB_SIZE)}, unk_token="w1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "w0"}
    settings |= {"chat_template": template} if template else {}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return model
