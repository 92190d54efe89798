"""mlx-lm's formats of a row, and what makes one odd.

Whether an odd row can be trained on depends on the chat template, so it is later tried.
"""

from types import SimpleNamespace
from typing import Any

from sharded_lm.inputs.errors import InputError, quote
from sharded_lm.inputs.jsonl import Row

# In the order that mlx-lm tries them: the option that renames each field, and its usual name.
_FORMATS = {
    "completions": {"prompt_feature": "prompt", "completion_feature": "completion"},
    "chat": {"chat_feature": "messages"},
    "text": {"text_feature": "text"},
}
PAIR_FIELDS = ["chosen", "rejected"]
REPLY_ROLES = {"assistant", "model"}
RESULT_ROLES = {"tool", "function", "ipython", "observation"}
ROLES = {"system", "developer", "user", *REPLY_ROLES, *RESULT_ROLES}


class Format:
    """As in mlx-lm, a file's first row sets it."""

    def __init__(self, first: Row, args: SimpleNamespace) -> None:
        formats = {
            kind: [getattr(args, option, usual) for option, usual in features.items()]
            for kind, features in _FORMATS.items()
        }
        is_pair = set(PAIR_FIELDS) <= _cased(first, PAIR_FIELDS).keys()
        if args.objective == "dpo":
            formats = {"pairs": PAIR_FIELDS}
            if not is_pair:
                raise InputError(
                    f"objective dpo needs the fields 'prompt', 'chosen' and 'rejected', found "
                    f"{_names(first)}; rename them, or drop objective"
                )
        exact = (kind for kind, fields in formats.items() if set(fields) <= first.keys())
        close = (k for k, fields in formats.items() if set(fields) <= _cased(first, fields).keys())
        if (kind := next(exact, None) or next(close, None)) is None:
            if is_pair:
                raise InputError(
                    "this row has a chosen and a rejected answer, which is preference data; set "
                    "'objective: dpo', or pass --objective dpo"
                )
            wanted = ", or ".join(" and ".join(map(repr, fields)) for fields in formats.values())
            raise InputError(
                f"expected the fields {wanted}, found {_names(first)}; rename them, or set "
                "prompt_feature, completion_feature, chat_feature or text_feature in the config"
            )
        if kind == "text" and args.train_on != "all":
            raise InputError(
                "text rows have no prompt to mask; drop mask_prompt and train_on, or use prompt "
                "and completion rows"
            )
        self.kind, self.fields = kind, formats[kind]
        # The first role that no chat template is likely to know.
        self.unknown_role: str | None = None

    def tidy(self, row: Row) -> Row:
        """The row with its fields in the letter case that mlx-lm looks for."""
        row = _cased(row, [*self.fields, "tools", *(["prompt"] if self.kind == "pairs" else [])])
        if self.kind == "chat" and isinstance(messages := row.get(self.fields[0]), list):
            keys = ["role", "content", "tool_calls", "weight"]
            messages[:] = [_cased(m, keys) if isinstance(m, dict) else m for m in messages]
        return row

    def is_odd(self, row: Row) -> bool:
        """Whether it is more than plain text in the usual fields, and so might be refused."""
        if missing_field(row, self.fields):
            return True
        if self.kind != "chat":
            return not all(isinstance(row[field], str) and row[field] for field in self.fields)
        messages = row[self.fields[0]]
        if not isinstance(messages, list) or not messages:
            return True
        return any(map(self._is_odd_message, messages))

    def _is_odd_message(self, message: Any) -> bool:
        if not isinstance(message, dict) or not isinstance(role := message.get("role"), str):
            return True
        if role.strip().lower() not in ROLES:
            self.unknown_role = self.unknown_role or role
            return True
        return message.keys() != {"role", "content"} or not isinstance(message["content"], str)


def missing_field(row: Row, fields: list[str]) -> str | None:
    for field in (field for field in fields if field not in row):
        return (
            f"the field {field!r} is missing (found {_names(row)}); give every row the format of "
            "the first"
        )
    return None


def _cased(row: Row, names: list[str]) -> Row:
    """Renames a key only if it is the one spelling of a name that is missing."""
    for name in (name for name in names if name not in row):
        if len(spellings := [key for key in row if key.lower() == name.lower()]) == 1:
            row = {name if key in spellings else key: value for key, value in row.items()}
    return row


def _names(row: Row) -> str:
    return ", ".join(map(quote, list(row)[:8])) or "none"
