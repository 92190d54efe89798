"""What trying the data adds to the processor time that mlx-lm takes to tokenize it."""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

from mlx_lm.utils import load_tokenizer

from sharded_lm.inputs import data, options
from sharded_lm.rows import trial
from sharded_lm.rows.split import load_splits
from sharded_lm.rows.summary import summary

TEXT = Path(__file__).parents[1] / "data" / "train.jsonl"
# Stock and the trial take turns this often, so that a change in the machine's speed hits both.
TURN = 500


def write_rows(folder: str, count: int, chats: bool) -> None:
    lines = [json.loads(line)["text"] for line in TEXT.read_text().splitlines()]
    pick = random.Random(0).choice
    with open(f"{folder}/train.jsonl", "w") as file:
        for _ in range(count):
            row = {"prompt": pick(lines), "completion": pick(lines)}
            print(json.dumps(row if chats else {"text": " ".join(row.values())}), file=file)


def measure(model: str, count: int, chats: bool) -> None:
    tokenizer = load_tokenizer(model)
    with tempfile.TemporaryDirectory() as folder:
        write_rows(folder, count, chats)
        args = options.parse(["--train", "--data", folder, "--iters", str(count)])
        args.mask_prompt, args.train_on = chats, "last_reply" if chats else "all"
        records = data.read(args)
    stock = data.datasets(args, records, tokenizer)[0]
    done, stock_seconds = 0, 0.0

    def stock_takes_a_turn() -> None:
        nonlocal done, stock_seconds
        start = time.process_time()
        for index in range(done, min(done + TURN, count)):
            stock.process(stock[index])
        done += TURN
        stock_seconds += time.process_time() - start

    start = time.process_time()
    train = load_splits(args, records, tokenizer, len(tokenizer.get_vocab()))[0]
    drawn = {train: list(range(count))}
    trial.try_rows(drawn, stock_takes_a_turn)
    said = list(summary(args, drawn))
    ours = time.process_time() - start - stock_seconds
    assert done >= count
    print(said[0][1])
    print(
        f"{'masked chats' if chats else 'text'}: tokenizing takes {stock_seconds:.1f} s, and the "
        f"trial with it {ours:.1f} s, which adds {ours / stock_seconds - 1:.0%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=20_000)
    args = parser.parse_args()
    for chats in (False, True):
        measure(args.model, args.rows, chats)


if __name__ == "__main__":
    main()
