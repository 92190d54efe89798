"""Reading the 'key: value' lines of a config file by a table of their rules."""

import copy
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sharded_lm.inputs import values
from sharded_lm.inputs.config_file import Key
from sharded_lm.inputs.errors import InputError, nearest, quote
from sharded_lm.inputs.findings import Findings
from sharded_lm.inputs.values import Rule


@dataclass(frozen=True)
class Section:
    """A key that is null or wrong is left out, or has its default."""

    rules: Mapping[str, "Rule | Section"]
    defaults: Any = field(default_factory=dict)
    required: Sequence[str] = ()
    # An unknown key is ignored, as mlx-lm does, unless this says otherwise of it and its section.
    refuses: Callable[[str, Mapping[str, Any]], bool] = lambda *_: False
    hints: Mapping[str, str] = field(default_factory=dict)  # What to say of such keys.
    ours: Collection[str] = ()  # The keys that mlx-lm does not read in any spelling.
    finish: Rule = dict  # For what depends on several keys, once each has been read.
    may_be_off: bool = False  # mlx-lm skips it if it is false or empty.
    may_be_list: bool = False


def read(section: Section, written: Any, where: str, findings: Findings, name: str = "") -> Any:
    """Raises if the section is wrong as a whole. What is wrong with a key goes to `findings`."""
    is_off = not written or values.is_unset(written) or values.word(written) == "false"
    if section.may_be_off and is_off:
        return None
    if section.may_be_list and isinstance(written, list):
        return [_read_one(section, item, where, findings, name) for item in written]
    return _read_one(section, written, where, findings, name)


def _read_one(section: Section, written: Any, where: str, findings: Findings, parent: str) -> Any:
    if not isinstance(written, dict):
        problem = values.expected("'key: value' lines", written)
        raise InputError(f"{where}: {problem}")
    errors_before = len(findings.errors)
    found = copy.deepcopy(section.defaults) | _read_keys(section, written, findings, parent)
    missing = [key for key in section.required if key not in found]
    if missing and len(findings.errors) > errors_before:
        return None
    if missing:
        raise InputError(f"{where}: {missing[0]!r} is missing; add it")
    return values.read(section.finish, found, where)


def _read_keys(
    section: Section, written: Mapping[Key, Any], findings: Findings, parent: str
) -> dict[str, Any]:
    spelt = {own: re.sub(r"[-\s]", "_", own.strip().lstrip("-").lower()) for own in written}
    # Of several spellings, the one that mlx-lm would read, or else the last.
    chosen = {key: key if key in written else own for own, key in spelt.items()}
    items = {spelt[own]: item for own, item in written.items()}
    prefix = f"{parent}." if parent else ""
    found = {}
    for own, item in written.items():
        key = spelt[own]
        name, own_name = prefix + key, prefix + own[:100]
        where, rule = f"{own.place}: {own_name}", section.rules.get(key)
        try:
            if rule is None:
                hint = _hint(section, key)
                if section.refuses(key, items):
                    hint = hint or f"the keys are {', '.join(section.rules)}"
                    raise InputError(f"{where}: unknown key; {hint}")
                findings.ignored[own_name] = hint
            elif chosen[key] != own:
                findings.ignored[own_name] = f"it repeats {quote(chosen[key])}"
            elif item is not None:
                found[key] = _read_value(rule, item, where, findings, name)
                if own != key and key not in section.ours:
                    findings.respelt[name] = own_name
        except InputError as error:
            findings.errors.append((name, error))
    return found


def _read_value(rule: Rule | Section, item: Any, where: str, findings: Findings, name: str) -> Any:
    if isinstance(rule, Section):
        return read(rule, item, where, findings, name)
    value = values.read(rule, item, where)
    if value is False and not isinstance(item, values.Unquoted):
        findings.remark(where, "taken as false, but mlx_lm.lora takes any quoted text as true")
    if values.is_octal(item) and isinstance(value, int):
        findings.remark(where, f"YAML reads a leading zero as octal, so this is {value}")
    return value


def _hint(section: Section, key: str) -> str:
    if key in section.hints:
        return section.hints[key]
    match = nearest(key, section.rules)
    return f"did you mean {match!r}?" if match else ""
