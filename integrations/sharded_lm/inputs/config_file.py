"""Reads a YAML file into untyped `Value`s that remember their lines."""

from functools import partial
from pathlib import Path

import yaml

from sharded_lm.inputs.errors import InputError, quote
from sharded_lm.inputs.findings import Findings
from sharded_lm.inputs.text_file import read_lines
from sharded_lm.inputs.values import Value

MAX_BYTES = 1_000_000
MAX_VALUES = 20_000  # With aliases expanded.
MAX_DEPTH = 32

_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {
    _TAG + name
    for name in ("str", "int", "float", "bool", "null", "timestamp", "value", "seq", "map")
}


def read_config(path: Path, findings: Findings) -> Value:
    """The file's one document. An empty file is an empty section."""
    lines = read_lines(path, max_bytes=MAX_BYTES, max_line=MAX_BYTES)
    # Text copied from a web page has no-break spaces, which YAML takes for letters.
    source = "".join(line for _, line in lines).replace("\N{NO-BREAK SPACE}", " ")
    try:
        _check_limits(path, source)
        nodes = yaml.compose_all(source, yaml.SafeLoader)
        documents = [node for node in nodes if node.tag != _TAG + "null"]
    except yaml.reader.ReaderError as error:
        line = source.count("\n", 0, error.position) + 1
        raise InputError(
            f"{path}:{line}: YAML does not allow the character U+{error.character:04X}; remove it"
        ) from None
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(path, error) from None
    except (ValueError, OverflowError) as error:
        if isinstance(error, InputError):
            raise
        # PyYAML lets this through for an escape past the end of Unicode, as in "\UFFFFFFFF".
        raise InputError(f"{path}: not valid YAML ({error}); check its backslashes") from None
    if len(documents) > 1:
        raise InputError(
            f"{path}:{_line(documents[1])}: a second YAML document; remove the '---' above it"
        )
    if not documents:
        return Value({}, str(path), findings=findings)
    return _Expander(path, findings).expand(documents[0], "", _line(documents[0]), 0)


def _line(item: yaml.Node | yaml.Event) -> int:
    return int(item.start_mark.line) + 1 if item.start_mark else 1


def _check_size(path: Path, line: int, count: int, depth: int) -> None:
    if count > MAX_VALUES:
        raise InputError(
            f"{path}:{line}: over the limit of {MAX_VALUES:,} values, counting what aliases "
            "repeat; use fewer"
        )
    if depth > MAX_DEPTH:
        raise InputError(
            f"{path}:{line}: nested over the limit of {MAX_DEPTH} levels; flatten it, and let "
            "no alias contain itself"
        )


def _check_limits(path: Path, source: str) -> None:
    """Stops early, before PyYAML recurses over the whole file."""
    count = depth = 0
    for event in yaml.parse(source, yaml.SafeLoader):
        count += isinstance(event, yaml.NodeEvent)
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        _check_size(path, _line(event), count, depth)


def _syntax_error(path: Path, error: yaml.MarkedYAMLError) -> InputError:
    problem = f"{error.context or ''} {error.problem}".strip()
    # An unclosed quote or bracket is noticed far below the line that needs the fix.
    unclosed = any(word in problem for word in ("quoted scalar", "flow", "simple key"))
    mark = (error.context_mark if unclosed else None) or error.problem_mark
    if "'\\t'" in problem:
        fix = "use spaces, not tabs"
    elif "'`'" in problem:
        fix = "remove the Markdown backticks"
    elif "alias" in problem:
        fix = "put quotes around a value that starts with *"
    elif "escape" in problem:
        fix = "use single quotes around backslashes"
    else:
        fix = "check the indentation, the quotes and brackets, and the space after each colon"
    line = mark.line + 1 if mark else 1
    return InputError(f"{path}:{line}: not valid YAML ({problem[:200]}); {fix}")


class _Expander:
    """Copies PyYAML's node graph into a tree, following aliases and `<<` merges."""

    def __init__(self, path: Path, findings: Findings) -> None:
        self.path, self.findings = path, findings
        self.count = 0

    def expand(self, node: yaml.Node, name: str, line: int, depth: int) -> Value:
        self.count += 1
        _check_size(self.path, line, self.count, depth)
        where = f"{self.path}:{line}" + (f": {name[:100]}" if name else "")
        if node.tag not in _PLAIN_TAGS:
            raise InputError(f"{where}: the tag {quote(node.tag)} is not supported; remove it")
        value = partial(Value, where=where, findings=self.findings, name=name)
        if isinstance(node, yaml.ScalarNode):
            content = None if node.tag == _TAG + "null" else node.value
            return value(content, quoted=node.style is not None)
        if isinstance(node, yaml.SequenceNode):
            return value([self.expand(n, name, _line(n), depth + 1) for n in node.value])

        own: dict[str, Value] = {}
        merged: dict[str, Value] = {}
        for key, child in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(
                    f"{self.path}:{_line(key)}: a key must be a name; write 'key: value'"
                )
            if key.tag == _TAG + "merge":
                merge = self.expand(child, name, _line(key), depth + 1)
                for source in merge.content if isinstance(merge.content, list) else [merge]:
                    if not isinstance(source.content, dict):
                        raise source.expected("a section after '<<'")
                    merged = source.content | merged
                continue
            child_name = f"{name}.{key.value[:100]}" if name else key.value[:100]
            item = self.expand(child, child_name, _line(key), depth + 1)
            if key.value in own:
                item.remark("set more than once; the last counts, as in mlx_lm.lora")
            own[key.value] = item
        return value(merged | own)
