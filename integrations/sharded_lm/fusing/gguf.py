"""`--export-gguf`: llama.cpp's own converter, run on the model in transformers' format.

It needs torch and an older transformers than mlx-lm allows, so it has an environment of its own.
"""

import json
import shlex
import shutil
import subprocess
from pathlib import Path

from sharded_lm.fusing.job import Job
from sharded_lm.inputs.errors import InputError

# Its name where llama.cpp's scripts are installed as a package, and in a clone.
_NAMES = ("llama-convert-hf-to-gguf", "convert_hf_to_gguf.py")
_TYPES = {"bfloat16": "bf16", "float16": "f16", "float32": "f32"}
_INSTALL = (
    "git clone --depth 1 https://github.com/ggml-org/llama.cpp",
    "python3 -m venv llama.cpp/.venv",
    "llama.cpp/.venv/bin/pip install -r llama.cpp/requirements/requirements-convert_hf_to_gguf.txt",
)


def check_path(job: Job) -> None:
    parent = job.gguf_file.parent
    if job.gguf_file.is_dir() or Path(job.save_path, job.gguf_path).is_dir():
        raise InputError(f"--gguf-path: {job.gguf_path} is a folder; name a file")
    if not parent.is_dir() and parent != job.folder:
        raise InputError(f"--gguf-path: there is no folder {parent}; make it first")


def find_converter(job: Job) -> str:
    if found := next(filter(None, map(shutil.which, _NAMES)), None):
        return found
    fuse = ["sharded_lm.fuse", "--model", job.model, "--adapter-path", job.adapter_path]
    fuse += ["--save-path", job.save_path, "--format", "transformers"]
    convert = ["llama.cpp/.venv/bin/python", "llama.cpp/convert_hf_to_gguf.py", job.save_path]
    convert += ["--outfile", str(job.gguf_file)]
    raise InputError(
        "--export-gguf needs llama.cpp's convert_hf_to_gguf.py on the PATH, so nothing was "
        "written. These commands make the file:",
        *_INSTALL,
        shlex.join(fuse),
        shlex.join(convert),
    )


def convert(converter: str, model: Path, file: Path, name: str) -> None:
    """In the dtype of the folder `model`, since a narrower one could round the tune away."""
    kind = _TYPES[json.loads((model / "config.json").read_bytes())["dtype"]]
    # The converter reads braces in a file's name as a template.
    made = file.with_name("converted.gguf")
    done = subprocess.run(
        [converter, model, "--outfile", made, "--outtype", kind, f"--model-name={name}"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if done.returncode or not made.is_file():
        last_line = done.stdout.strip().rpartition("\n")[2][:300]
        raise InputError(
            f"--export-gguf: llama.cpp's {converter} failed ({last_line}), so nothing was "
            "written; update it and its requirements, or use --format transformers alone"
        )
    made.rename(file)
