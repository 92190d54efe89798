"""A tiny model on disk, as `mlx_lm.load` and the commands read it. Needs no network."""

import importlib
import json
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

DATA = Path(__file__).parents[2] / "examples" / "data"
CONFIG = {
    "model_type": "llama",
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "vocab_size": 448,
    "tie_word_embeddings": True,
    "eos_token_id": 0,
    "torch_dtype": "float32",
}
_CHAT = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<eos>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def write_model(folder, *, flat=False, **config_overrides):
    """Write a llama with seeded random weights, and return `folder` as a Path.

    The weights follow the overrides: `torch_dtype="bfloat16"`, another `model_type`, or
    `quantization={"group_size": 32, "bits": 4}`. A row of DATA is about 25 tokens. With
    `flat` each tensor holds one number, which is quick to make at any size.
    """
    folder, config = Path(folder), CONFIG | config_overrides
    folder.mkdir(parents=True, exist_ok=True)
    architecture = importlib.import_module(f"mlx_lm.models.{config['model_type']}")
    mx.random.seed(0)
    model = architecture.Model(architecture.ModelArgs.from_dict(config))
    model.set_dtype(getattr(mx, config["torch_dtype"]))
    if "quantization" in config:
        nn.quantize(model, **config["quantization"])
    weights = dict(tree_flatten(model.parameters()))
    if flat:
        for number, (name, value) in enumerate(weights.items()):
            # No two alike, or all would be read from one place in the file.
            fill = number if value.dtype == mx.uint32 else 1e-4 * 1.01**number
            weights[name] = mx.full(value.shape, fill, value.dtype)
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder, min(config["vocab_size"], CONFIG["vocab_size"]))
    return folder


def write_tokenizer(folder, size=CONFIG["vocab_size"]):
    folder = Path(folder)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<eos>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    lines = (DATA / "train.jsonl").read_text().splitlines()
    tokenizer.train_from_iterator([json.loads(line)["text"] for line in lines], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<eos>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": _CHAT}))
