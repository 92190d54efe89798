"""The doctor's checks of the chunked loss and of the planner, on this machine's own device.

`sharded_optim.doctor` runs this module in a child process, and reads its last line.
"""

import gc
import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models import llama
from mlx_lm.tuner.trainer import default_loss
from tokenizers import Tokenizer, models, pre_tokenizers

from sharded_lm import lora, plan
from sharded_lm.head.loss import loss
from sharded_lm.planning.planner import MARGIN, Planner
from sharded_optim.integration import can_read_graphs, measure_speeds, one_block, size_text
from sharded_optim.testing import rehearse

# As a share of stock's loss, or of its gradient for a tensor. Only the order of sums may differ.
_TOLERANCE = 1e-3
_MOST_LOGITS_ARRAYS = 0.5
_HEAD_SIZE, _SHORT_ROW = 64, 128

# The name of a check; "ok", "warning" or "failed"; and what it saw.
Finding = tuple[str, str, str]


class Size(NamedTuple):
    """Of a llama, and of the batch that it is given."""

    vocabulary: int
    width: int
    blocks: int
    tokens: int


_LARGE, _SMALL = Size(32000, 512, 8, 2048), Size(4096, 128, 3, 512)
# So narrow a model that its logits make the peak.
_FOR_THE_LOSS = Size(16000, 32, 1, 2048)
# Operations a second at which the large size takes seconds. Every Mac's GPU does over 1e12.
_FAST = 5e11


def size_for_this_machine() -> Size:
    matrix, seconds = mx.ones((1024, 1024)), []
    for _ in range(5):
        start = time.perf_counter()
        mx.eval(matrix @ matrix)
        seconds.append(time.perf_counter() - start)
    return _LARGE if 2 * 1024**3 / min(seconds) > _FAST else _SMALL


def check_loss(size: Size) -> Finding:
    """Beside stock's, on short rows."""
    model = _llama(_config(size))
    rows = size.tokens // _SHORT_ROW
    batch = mx.random.randint(0, size.vocabulary, (rows, _SHORT_ROW + 1))
    lengths = mx.array([[row, _SHORT_ROW - row] for row in range(rows)])
    mx.eval(batch)
    ours, our_peak = _loss_and_gradients(loss, model, batch, lengths)
    # Stock takes one token more of each row for a target.
    shorter = lengths - mx.array([0, 1])
    stock, stock_peak = _loss_and_gradients(default_loss, model, batch, shorter)
    errors = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(ours, stock)]
    error = float(np.max(errors))
    if not error <= _TOLERANCE:
        return "loss", "failed", f"it or a gradient differs from stock's by {error:.1e}"
    logits_bytes = size.tokens * size.vocabulary * mx.float32.size
    text = (
        f"within {error:.0e} of stock's, and adds {our_peak / logits_bytes:.2f} of a logits array "
        f"where stock's adds {stock_peak / logits_bytes:.2f}"
    )
    if our_peak > _MOST_LOGITS_ARRAYS * logits_bytes:
        return "loss", "warning", f"{text}; {_MOST_LOGITS_ARRAYS} or less was expected"
    return "loss", "ok", text


def check_plan(size: Size) -> Finding:
    """Of two steps of `sharded_lm.lora`, with its loading and saving."""
    if not can_read_graphs():
        return "plan", "warning", "the graphs of this MLX release cannot be read, so none is made"
    with tempfile.TemporaryDirectory() as folder:
        flags = _write_job(Path(folder), size)
        args = plan.parse([*flags, "--ranks=1"])
        planner = Planner(args)
        (planned,) = planner.peaks(planner.given(3))
        measured = _added_peak(lambda: lora.run(flags))
    error = planned / measured - 1
    text = f"planned {size_text(planned)}, and the run peaked at {size_text(measured)}"
    if abs(error) > MARGIN - 1:
        return "plan", "warning", f"{text}; the plan is off by {error:+.0%}"
    return "plan", "ok", text


def check_block(size: Size) -> Finding:
    """The figures from which a plan is composed, beside those of a real block."""
    if not can_read_graphs():
        return "block", "warning", "the graphs of this MLX release cannot be read"
    block = _llama(_config(size._replace(blocks=1))).layers[0]
    mx.eval(x := mx.random.normal((1, size.tokens, size.width)))
    planned = one_block.planned(block, x, "causal", measure_speeds())
    measured = one_block.measured(block, x, "causal")
    text = (
        f"planned and measured: saves {size_text(planned.saved)} and {size_text(measured.saved)}, "
        f"peaks at {size_text(planned.peak)} and {size_text(measured.peak)}, takes "
        f"{1e3 * planned.seconds:.1f} and {1e3 * measured.seconds:.1f} ms"
    )
    errors = (abs(one / other - 1) for one, other in zip(planned[:2], measured[:2]))
    return "block", "warning" if max(errors) > MARGIN - 1 else "ok", text


def _config(size: Size) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "vocab_size": size.vocabulary,
        "hidden_size": size.width,
        "intermediate_size": 2 * size.width,
        "num_hidden_layers": size.blocks,
        "num_attention_heads": max(1, size.width // _HEAD_SIZE),
        "rms_norm_eps": 1e-5,
    }


def _llama(config: dict[str, Any]) -> nn.Module:
    mx.random.seed(0)
    model: nn.Module = llama.Model(llama.ModelArgs.from_dict(config))
    mx.eval(model.parameters())
    return model


def _added_peak(work: Callable[[], object]) -> int:
    gc.collect()
    mx.synchronize()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    work()
    return mx.get_peak_memory() - before


def _loss_and_gradients(
    function: Callable[..., Any], model: nn.Module, batch: mx.array, lengths: mx.array
) -> tuple[list[np.ndarray], int]:
    """Their values, and the memory that computing them takes."""
    step = mx.compile(nn.value_and_grad(model, lambda: function(model, batch, lengths)[0]))
    arrays = list(dict(tree_flatten(step())).values())
    peak = _added_peak(lambda: mx.eval(arrays))
    return [np.array(array) for array in arrays], peak


def _write_job(folder: Path, size: Size) -> list[str]:
    """Write a model and one long row, and return the flags that train it."""
    config = _config(size)
    _llama(config).save_weights(str(folder / "model.safetensors"))
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(models.WordLevel({"end": 0, "word": 1}, unk_token="end"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "end"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "train.jsonl").write_text(json.dumps({"text": "word " * (size.tokens - 1)}))
    return [
        *(f"--model={folder}", f"--data={folder}", f"--adapter-path={folder / 'out'}"),
        *("--train", "--fine-tune-type=full", "--num-layers=-1", "--zero-stage=3"),
        *("--iters=2", "--batch-size=1", f"--max-seq-length={size.tokens + 1}"),
        "--keep-checkpoints=0",
    ]


def main() -> None:
    # Some GPUs would otherwise multiply float32 matrices with 10 bits of mantissa.
    os.environ["MLX_ENABLE_TF32"] = "0"
    # As one rank by itself, whatever a launcher has left in the environment.
    with rehearse(1):
        size = size_for_this_machine()
        findings = [check_loss(_FOR_THE_LOSS), check_block(size), check_plan(size)]
    print(f"\n{json.dumps(findings)}")


if __name__ == "__main__":
    main()
