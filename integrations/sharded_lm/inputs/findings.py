"""What reading the options has found, so that one run reports all of it."""

from collections.abc import Collection
from dataclasses import dataclass, field

from sharded_lm.inputs.errors import InputError, printable
from sharded_optim.integration import warn

_MOST_LISTED = 100


@dataclass
class Findings:
    # Each with the dotted name of its key.
    errors: list[tuple[str, InputError]] = field(default_factory=list)
    # The keys that mlx-lm ignores, and so do we, each with a hint or "".
    ignored: dict[str, str] = field(default_factory=dict)
    # The keys that we obey in a spelling that mlx-lm would ignore: its spelling, and the user's.
    respelt: dict[str, str] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)

    def remark(self, where: str, text: str) -> None:
        self.remarks.append(f"{where}: {text}")

    def excuse(self, unused: Collection[str]) -> None:
        """mlx-lm never looks at a key that the run does not use, so no value is wrong there."""
        self.respelt = {name: own for name, own in self.respelt.items() if name not in unused}
        errors, self.errors = self.errors, []
        for name, error in errors:
            if any(f"{name}.".startswith(f"{key}.") for key in unused):
                self.ignored[name] = "this run does not use it"
            else:
                self.errors.append((name, error))

    def wrong(self) -> set[str]:
        return {name.lstrip("-").partition(".")[0] for name, _ in self.errors}

    def report(self) -> None:
        if self.ignored:
            keys = [f"{name} ({hint})" if hint else name for name, hint in self.ignored.items()]
            warn(printable(f"Ignored, as in mlx_lm.lora: {', '.join(_capped(keys))}."))
        if self.respelt:
            keys = [f"{written} (write {name})" for name, written in self.respelt.items()]
            warn(printable(f"Obeyed, though mlx_lm.lora would ignore it: {', '.join(keys)}."))
        for remark in _capped(self.remarks):
            warn(printable(remark))
        if self.errors:
            raise InputError(*_capped([p for _, error in self.errors for p in error.problems]))


def _capped(items: list[str]) -> list[str]:
    more = len(items) - _MOST_LISTED
    return [*items[:_MOST_LISTED], f"and {more} more"] if more > 0 else items
