"""Reads a YAML file into dicts, lists and text, with mlx-lm's loader. Keys know their lines."""

from pathlib import Path
from typing import Any, ClassVar

import yaml
from mlx_lm.lora import yaml_loader

from sharded_lm.inputs.errors import InputError, quote
from sharded_lm.inputs.findings import Findings
from sharded_lm.inputs.text_file import read_lines
from sharded_lm.inputs.values import Unquoted

MAX_BYTES = 1_000_000
MAX_VALUES = 20_000  # With aliases expanded.
MAX_DEPTH = 32

_TAG = "tag:yaml.org,2002:"
# By a word of PyYAML's message.
_FIXES = {
    "'\\t'": "use spaces, not tabs",
    "'`'": "remove the Markdown backticks",
    "alias": "put quotes around a value that starts with *",
    "escape": "use single quotes around backslashes",
}
_TOO_DEEP = f"nested over the limit of {MAX_DEPTH} levels; flatten it"
_USUAL_FIX = "check the indentation, the quotes and brackets, and the space after each colon"


class Key(str):
    """A key as it was written."""

    place: str  # Such as "run.yaml:3".


def read_config(path: Path, findings: Findings) -> Any:
    """The file's one document. An empty file is an empty section."""
    lines = read_lines(path, max_bytes=MAX_BYTES, max_line=MAX_BYTES)
    # Text copied from a web page is indented with no-break spaces, which YAML takes for letters.
    source = "".join(line for _, line in lines).replace("\N{NO-BREAK SPACE}", " ")
    try:
        return _Loader(path, source, findings).only_document()
    except InputError:
        raise
    except RecursionError:
        raise InputError(f"{path}: {_TOO_DEEP}") from None
    except yaml.reader.ReaderError as error:
        line = source.count("\n", 0, error.position) + 1
        raise InputError(
            f"{path}:{line}: YAML does not allow the character U+{error.character:04X}; remove it"
        ) from None
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(path, error) from None
    except (ValueError, OverflowError) as error:  # For an escape past the end of Unicode.
        raise InputError(f"{path}: not valid YAML ({error}); check its backslashes") from None


def _syntax_error(path: Path, error: yaml.MarkedYAMLError) -> InputError:
    problem = f"{error.context or ''} {error.problem}".strip()
    # An unclosed quote or bracket is noticed far below the line that needs the fix.
    unclosed = any(word in problem for word in ("quoted scalar", "flow", "simple key"))
    mark = error.context_mark if unclosed and error.context_mark else error.problem_mark
    line = mark.line + 1 if mark else 1
    fix = next((fix for word, fix in _FIXES.items() if word in problem), _USUAL_FIX)
    return InputError(f"{path}:{line}: not valid YAML ({problem[:200]}); {fix}")


class _Loader(yaml_loader):
    """Keeps scalars as text, for their keys' rules to read: YAML would take `1:3` for 63."""

    # With none for any tag, PyYAML builds each node as a scalar, a sequence or a mapping.
    yaml_constructors: ClassVar[dict[Any, Any]] = {}

    def __init__(self, path: Path, source: str, findings: Findings) -> None:
        super().__init__(source)
        self._path, self._findings, self._values = path, findings, 0

    def only_document(self) -> Any:
        documents: list[Any] = []
        while self.check_node():
            documents.append(self.get_node())
        documents = [node for node in documents if node.tag != _TAG + "null"]
        if not documents:
            return {}
        if len(documents) > 1:
            raise self._error(documents[1], "a second YAML document; remove the '---' above it")
        self._check(documents[0], depth=1)
        return self.construct_document(documents[0])

    def construct_scalar(self, node: Any) -> Any:
        kind = node.tag.removeprefix(_TAG)
        if kind in ("int", "float", "bool") and node.style is None:
            return Unquoted(node.value)
        return None if kind == "null" else node.value

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        self.flatten_mapping(node)
        section: dict[Key, Any] = {}
        for name, value in node.value:
            key = Key(name.value)
            key.place = self._place(name)
            section.pop(key, None)  # Or a repeated key would keep its first place.
            section[key] = self.construct_object(value)
        return section

    def _check(self, node: yaml.Node, depth: int) -> None:
        """Follows aliases, so that what they repeat counts, before anything is built of it."""
        self._values += 1
        if self._values > MAX_VALUES:
            problem = f"over the limit of {MAX_VALUES:,} values, counting what aliases repeat"
            raise self._error(node, f"{problem}; use fewer")
        if depth > MAX_DEPTH:
            raise self._error(node, _TOO_DEEP)
        if node.tag not in yaml_loader.yaml_constructors:
            raise self._error(node, f"the tag {quote(node.tag)} is not supported; remove it")
        if isinstance(node, yaml.SequenceNode):
            for item in node.value:
                self._check(item, depth + 1)
        elif isinstance(node, yaml.MappingNode):
            names = set()
            for key, value in node.value:
                if not isinstance(key, yaml.ScalarNode):
                    raise self._error(key, "a key must be a name; write 'key: value'")
                if key.value in names:
                    remark = "set more than once; the last counts, as in mlx_lm.lora"
                    self._findings.remark(f"{self._place(key)}: {key.value[:100]}", remark)
                names.add(key.value)
                self._check(value, depth + 1)

    def _place(self, node: yaml.Node) -> str:
        return f"{self._path}:{node.start_mark.line + 1}"

    def _error(self, node: yaml.Node, problem: str) -> InputError:
        return InputError(f"{self._place(node)}: {problem}")
