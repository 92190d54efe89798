"""`sharded_lm.loss` beside `default_loss`: a compiled pass over one row of 2,048 tokens."""

import argparse
import statistics
import time
from functools import partial

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import llama
from mlx_lm.tuner.trainer import default_loss

import sharded_lm

TOKENS, WIDTH = 2048, 576  # SmolLM2-135M's width.


class Block(nn.Module):
    """Costs next to nothing, so that the figures are those of the head and the loss alone."""

    use_sliding = False

    def __init__(self) -> None:
        super().__init__()
        self.gain = mx.ones(WIDTH)

    def __call__(self, x: mx.array, *_: object, **__: object) -> mx.array:
        return x * self.gain


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--words", type=int, default=49152, help="the size of the vocabulary")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    args = parser.parse_args()
    repeats, words, dtype = args.repeats, args.words, getattr(mx, args.dtype)
    model = llama.Model(
        llama.ModelArgs("llama", WIDTH, 1, 1, 9, 1e-5, words, tie_word_embeddings=False)
    )
    model.model.layers = [Block()]
    model.model.embed_tokens.freeze()
    model.set_dtype(dtype)
    batch = mx.random.randint(0, words, (1, TOKENS + 1)), mx.array([[0, TOKENS]])
    mx.eval(model.parameters(), batch)
    for head in ("trained", "frozen"):
        if head == "frozen":
            model.lm_head.freeze()
        steps = [
            mx.compile(nn.value_and_grad(model, partial(loss, model)), model.state, model.state)
            for loss in (sharded_lm.loss, default_loss)
        ]
        seconds, added = [[], []], [0, 0]
        for _ in range(repeats + 1):
            for index, step in enumerate(steps):
                mx.clear_cache()
                mx.reset_peak_memory()
                start = time.process_time()
                mx.eval(results := step(*batch))
                seconds[index].append(time.process_time() - start)
                added[index] = mx.get_peak_memory() - mx.get_active_memory()
                del results
        ours, plain = (statistics.median(times[1:]) for times in seconds)
        arrays = [nbytes / (dtype.size * TOKENS * words) for nbytes in added]
        print(
            f"{head} head: adds {arrays[0]:.2f} logits arrays, against {arrays[1]:.2f}; "
            f"takes {ours:.2f} s, {ours / plain:.2f} of the plain loss's time"
        )


if __name__ == "__main__":
    main()
