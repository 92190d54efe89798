"""The command `sharded_lm.fuse`: a base and its tune as one model, holding one tensor at a time.

The model is written into a draft folder and loaded from there. Only then is `--save-path` touched.
"""

import glob
import os
import shutil
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import mlx.core as mx
from huggingface_hub import HfApi

from sharded_lm.compat.hub import NetworkError
from sharded_lm.fusing import (
    as_mlx,
    as_peft,
    as_transformers,
    destination,
    gguf,
    shards,
    side_files,
)
from sharded_lm.fusing.job import Job
from sharded_lm.inputs import origin
from sharded_lm.inputs.checks import check_model
from sharded_lm.inputs.errors import InputError, error_lines, printable
from sharded_lm.inputs.weights import check_adapter_folder, read_weights
from sharded_optim.integration import files, finish_loads, using_lazy_weights

_COMMAND = "sharded_lm.fuse"
_FORMATS = {"mlx": as_mlx, "transformers": as_transformers, "peft": as_peft}


def _parser() -> ArgumentParser:
    """The flags of `mlx_lm.fuse`, with `--format` and `--overwrite`."""
    parser = ArgumentParser(prog=_COMMAND, description="Write a base and its tune as one model.")
    add = parser.add_argument
    add("--model", default="mlx_model", help="The base: a folder, or its name on the Hub.")
    add("--adapter-path", default="adapters", help="A run's folder, or PEFT's.")
    add("--save-path", default="fused_model", help="The folder to write.")
    add(
        "--format",
        choices=_FORMATS,
        default="mlx",
        help="mlx (default); transformers, a whole model under Hugging Face's names; or peft, the "
        "adapters alone.",
    )
    add("--overwrite", action="store_true", help="Replace a model that --save-path holds.")
    add("--dequantize", action="store_true", help="Leave no layer quantized.")
    add("--export-gguf", action="store_true", help="Also run llama.cpp's converter on the model.")
    add("--gguf-path", default="ggml-model-f16.gguf", help="Its file, relative to --save-path.")
    add("--upload-repo", help="Upload the result to this repository on the Hub.")
    add("--trust-remote-code", action="store_true", help="Run code that comes with the model.")
    return parser


def _check_flags(job: Job) -> None:
    if job.format == "peft" and (job.export_gguf or job.dequantize):
        raise InputError(
            "--format peft writes no model for --export-gguf or --dequantize to act on; use "
            "--format transformers, or give the adapters to llama.cpp's convert_lora_to_gguf.py"
        )
    if job.export_gguf:
        gguf.check_path(job)


def _check_finite(adapters: Path) -> None:
    weights = read_weights(adapters, "--adapter-path")
    for name in sorted(weights):
        is_finite = mx.isfinite(weights.pop(name)).all()
        finish_loads([is_finite])
        if not is_finite:
            raise InputError(
                f"--adapter-path: {name} in {adapters} is not finite, so its run diverged; use an "
                "earlier save, or train with a lower learning_rate"
            )


def _dropped_senses(job: Job, draft: Path) -> list[str]:
    if job.format == "peft" or not (dropped := shards.dropped_senses(job.base, draft)):
        return []
    senses = " and ".join(dropped)
    if job.in_place:
        raise InputError(
            f"--save-path: mlx-lm drops the {senses} weights, so fusing into the model's own "
            "folder would destroy them; use a new folder"
        )
    return [
        f"mlx-lm drops the {senses} weights of {job.model}, so the fused model reads only text. "
        "Keep the base for other inputs."
    ]


def _write_gguf(job: Job, converter: str, tokenizer: Any, draft: Path) -> None:
    with ExitStack() as cleanup:
        model = draft
        if job.format != "transformers":
            model = cleanup.enter_context(destination.drafting(draft.parent))
            side_files.copy_from(job.base, tokenizer, model)
            as_transformers.write(job, model, "--export-gguf")
        gguf.convert(converter, model, draft / job.gguf_file.name, job.folder.name)


def _fuse(job: Job) -> None:
    check_model(job.model)
    adapters = check_adapter_folder(job.adapter_path)
    _check_flags(job)
    tokenizer = job.tokenizer()
    origin.check_not_fused(job.base, adapters)
    _check_finite(adapters)
    converter = None
    if job.export_gguf:
        as_transformers.checked_architecture(job, job.load_base()[0], "--export-gguf")
        converter = gguf.find_converter(job)
    tunes = [*origin.tunes_in(job.base), origin.Tune.of(adapters)]
    base_sha256 = [origin.digest(file) for file in shards.weights_files(job.base)]
    with ExitStack() as cleanup:
        draft = cleanup.enter_context(destination.drafting(job.folder))
        side_files.write_card(draft, job.hub_name, job.format)
        if job.format != "peft":
            side_files.copy_from(job.base, tokenizer, draft)
        # Now, to refuse before the long work, and again when it is done.
        destination.check_replaceable(job, destination.names_in(draft), base_sha256)
        notes = _FORMATS[job.format].write(job, draft)
        notes += _dropped_senses(job, draft)
        elsewhere = None
        if converter:
            _write_gguf(job, converter, tokenizer, draft)
            if job.gguf_file.parent != job.folder:
                # It may be on another disk, so it is copied there before anything is replaced.
                beside = cleanup.enter_context(destination.drafting(job.gguf_file.parent))
                elsewhere = Path(shutil.move(draft / job.gguf_file.name, beside))
        written = destination.contents(draft)
        record = origin.Record(
            base=job.hub_name or job.base.resolve().name,
            base_sha256=base_sha256,
            tunes=tunes,
            files={file.name: origin.digest(file) for file in written},
            gguf_sha256=origin.digest(elsewhere) if elsewhere else None,
        )
        files.write_text(draft / origin.RECORD, record.text())
        destination.check_replaceable(job, destination.names_in(draft), base_sha256)
        destination.publish(draft, job.folder)
        if elsewhere:
            files.publish(elsewhere, job.gguf_file)
    what = "adapters" if job.format == "peft" else "fused model"
    print(printable(f"Saved the {what} in {job.save_path}"))
    if converter:
        print(printable(f"Saved {job.gguf_file}"))
    for note in notes:
        print(f"note: {printable(note)}", file=sys.stderr)
    if job.upload_repo is not None:
        _upload(job, job.upload_repo, [origin.RECORD, *(f.relative_to(draft) for f in written)])


def _upload(job: Job, repository: str, names: list[str | Path]) -> None:
    """Only what was written, since the folder may hold other files of the user's."""
    patterns = [glob.escape(str(name)) for name in names]
    try:
        hub = HfApi()
        repository = hub.create_repo(repository, exist_ok=True).repo_id
        hub.upload_folder(repo_id=repository, folder_path=job.folder, allow_patterns=patterns)
    except (OSError, ValueError, NetworkError) as error:
        raise InputError(
            f"--upload-repo: {job.save_path} is saved, but was not uploaded ({str(error)[:300]}); "
            "check the name and `hf auth login`, and then use `hf upload`"
        ) from error
    print(printable(f"Uploaded it to {repository}"))


def main(argv: Sequence[str] | None = None) -> None:
    job, limit = Job(**vars(_parser().parse_args(argv))), mx.set_cache_limit(0)
    try:
        with using_lazy_weights():
            _fuse(job)
    except (ValueError, OSError) as error:
        if os.environ.get("SHARDED_OPTIM_TRACEBACK"):
            raise
        sys.exit(error_lines(_COMMAND, error))
    except KeyboardInterrupt:
        sys.exit(f"{_COMMAND}: interrupted")
    finally:
        mx.set_cache_limit(limit)


if __name__ == "__main__":
    main()
