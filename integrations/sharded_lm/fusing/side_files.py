"""A model's files other than its weights and config: the base's as they are, and a card."""

import contextlib
import shutil
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData

from sharded_lm.compat.hub import NetworkError

# Named one by one, since a base's folder may also hold the user's notes or data.
PATTERNS = (
    *("tokenizer.json", "tokenizer.model*", "tokenizer_config.json", "tekken.json", "*.tiktoken"),
    *("vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates"),
    *("generation_config.json", "preprocessor_config.json", "processor_config.json"),
)
_CODE_AND_TERMS = ("*.py", "LICENSE*", "NOTICE*")


def copy_from(base: Path, tokenizer: Any, draft: Path) -> None:
    """Saving the tokenizer anew would drop files, and write what older programs cannot read."""
    patterns = [*PATTERNS, *_CODE_AND_TERMS, *tokenizer.vocab_files_names.values()]
    for path in {path for pattern in patterns for path in base.glob(pattern)}:
        if path.is_dir():
            shutil.copytree(path, draft / path.name, copy_function=shutil.copyfile)
        elif not path.name.startswith("._"):
            shutil.copyfile(path, draft / path.name)


def write_card(draft: Path, hub_name: str | None, library: str) -> None:
    """With the licence and languages of the base's card, where the Hub can be reached."""
    data = ModelCardData()
    if hub_name:
        with contextlib.suppress(OSError, ValueError, NetworkError):
            data = ModelCard.load(hub_name).data
    data["base_model"] = hub_name
    data["library_name"], data["pipeline_tag"] = library, "text-generation"
    data["tags"] = [library]
    # They describe the base.
    data["eval_results"] = data["model_name"] = data["base_model_relation"] = None
    (draft / "README.md").write_text(f"---\n{data.to_yaml()}\n---\n", "utf-8")
