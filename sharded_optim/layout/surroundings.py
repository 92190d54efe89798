"""What code reads besides its arguments: globals, closures, and attributes of classes and modules.

Some of our results hold only while a user's code keeps doing the same thing. Any name that the
code mentions may be one that it reads, so this errs towards finding too much.
"""

import contextlib
import copy
import dis
import enum
import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import is_dataclass
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx.nn import Module
from mlx.optimizers import Optimizer

CONSTANTS = (bool, int, float, str, type(None), mx.Dtype, np.generic)
_NATIVE = (type(mx.add), np.ufunc, type(np.sum))
_INERT = (*CONSTANTS, bytes, complex, range, enum.Enum, *_NATIVE)
# Their methods only keep the books of the instance, which callers look at themselves.
_FRAMEWORK = (object, dict, Module, Optimizer)
_DYNAMIC = frozenset({"globals", "eval", "exec", "__import__"})
# It shows the code, globals and closure of the function that was compiled.
_COMPILED: Any = type(mx.compile(abs))
_CACHED: Any = type(functools.cache(abs))
_IMMUTABLE_TYPE = 1 << 8  # `Py_TPFLAGS_IMMUTABLETYPE`
_ABSENT = object()
_REMEMBERED = 256
_OUR_PACKAGE, *_ = __name__.split(".")


class _Slot(NamedTuple):
    """A name in a class or in a module's dict, or a closure's cell, and what it held."""

    owner: Any
    name: str
    value: Any

    def read(self) -> Any:
        if isinstance(self.owner, dict):
            return self.owner.get(self.name, _ABSENT)
        if isinstance(self.owner, type):
            return vars(self.owner).get(self.name, _ABSENT)
        try:
            return self.owner.cell_contents
        except ValueError:
            return _ABSENT

    def write(self, value: Any) -> None:
        if isinstance(self.owner, dict) and value is _ABSENT:
            del self.owner[self.name]
        elif isinstance(self.owner, dict):
            self.owner[self.name] = value
        else:
            name = self.name if isinstance(self.owner, type) else "cell_contents"
            if value is _ABSENT:
                delattr(self.owner, name)
            else:
                setattr(self.owner, name, value)


class _Names(NamedTuple):
    mentioned: frozenset[str]
    globals: frozenset[str]
    # The globals that it uses only as in `isinstance(x, Name)`, which runs none of their code.
    tested: frozenset[str]
    imports: bool


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> _Names:
    instructions = list(dis.get_instructions(code))
    # A string may be meant for `getattr`.
    mentioned = {*code.co_names, *(c for c in code.co_consts if isinstance(c, str))}
    tests = _in_type_tests(instructions)
    tested = {i.argval for i in tests}
    used = {i.argval for i in instructions if i.opname.endswith("_GLOBAL") and i not in tests}
    imports = any(i.opname == "IMPORT_NAME" for i in instructions)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            names = _names_in(inner)
            mentioned |= names.mentioned
            used |= names.globals
            tested |= names.tested
            imports |= names.imports
    identifiers = frozenset(filter(str.isidentifier, mentioned))
    return _Names(identifiers, frozenset(used), frozenset(tested - used), imports)


def _in_type_tests(instructions: list[dis.Instruction]) -> list[dis.Instruction]:
    """The loads of `A` and `B` in each `isinstance(x, A)` or `isinstance(x, (A, B))`."""
    found = []
    for start, first in enumerate(instructions):
        if (first.opname, first.argval) != ("LOAD_GLOBAL", "isinstance"):
            continue
        subject, *rest = instructions[start + 1 :]
        loads = list(itertools.takewhile(lambda i: i.opname == "LOAD_GLOBAL", rest))
        then = next(i for i in rest[len(loads) :] if i.opname not in ("BUILD_TUPLE", "PRECALL"))
        if subject.opname.startswith("LOAD_FAST") and (then.opname, then.arg) == ("CALL", 2):
            found += loads
    return found


class Surroundings:
    """What the functions and classes in `roots` can reach, as it is now.

    `methods` are the names by which the classes will be entered, and `names` are all that the code
    mentions. `unknown` names something within reach that could change unseen, such as a dict, an
    array or an object. It is empty if there is no such thing. `packages` are those in which the
    functions within reach were written.
    """

    def __init__(self, roots: Iterable[Any], methods: Iterable[str] = ()) -> None:
        self.unknown = ""
        self.packages: set[str] = set()
        self._slots: dict[tuple[int, str], _Slot] = {}
        self._seen: set[Hashable] = set()
        self._classes: list[type] = []
        self.names = set(methods)
        self._roots = list(roots)  # While these are held, nothing else can get their ids.
        for root in self._roots:
            self._visit(root, type(root).__name__, frozenset())
        # A method that is reached mentions more names, which may be attributes of any class.
        done = -1
        while done < len(self._slots):
            done = len(self._slots)
            for kind in list(self._classes):
                names = frozenset(self.names | _operators(kind))
                for name in names:
                    self._note(kind, name, names)

    def unchanged(self) -> bool:
        """Whether every name still holds the very same object. It cannot speak for `unknown`."""
        return all(slot.read() is slot.value for slot in self._slots.values())

    def put_back(self) -> None:
        """Make every name hold what it held, for good."""
        for slot in self._slots.values():
            if slot.read() is not slot.value:
                slot.write(slot.value)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Inside, every name holds what it held."""
        with contextlib.ExitStack() as stack:
            for slot in self._slots.values():
                if (now := slot.read()) is not slot.value:
                    stack.callback(slot.write, now)
                    slot.write(slot.value)
            yield

    def _note(self, owner: Any, name: str, mentioned: frozenset[str]) -> None:
        if (key := (id(owner), name)) in self._slots:
            if isinstance(self._slots[key].value, ModuleType):  # Now perhaps for other names.
                self._visit(self._slots[key].value, name, mentioned)
            return
        value = _Slot(owner, name, None).read()
        self._slots[key] = _Slot(owner, name, value)
        if value is not _ABSENT:
            self._visit(value, name, mentioned)

    def _note_tested(self, owner: dict[str, Any], name: str, mentioned: frozenset[str]) -> None:
        """A class that is only tested for is not entered. Other code may still use that name."""
        value = owner.get(name)
        if isinstance(value, type):
            self._slots[id(owner), f"isinstance {name}"] = _Slot(owner, name, value)
        else:
            self._note(owner, name, mentioned)

    def _visit(self, value: Any, name: str, mentioned: frozenset[str]) -> None:
        """`mentioned` are the names in the function that got hold of `value`."""
        if isinstance(value, _INERT) or _is_builtin(value):
            return
        if value is mx.distributed:
            return  # The planner's double answers there, and must get the real run's verdict.
        if isinstance(value, ModuleType):
            if (key := (id(value), mentioned)) not in self._seen:
                self._seen.add(key)
                for attribute in mentioned & vars(value).keys():
                    self._note(vars(value), attribute, mentioned)
        elif isinstance(value, tuple | frozenset):
            for item in value:
                self._visit(item, name, mentioned)
        elif isinstance(value, type):
            for kind in value.__mro__:
                if kind not in _FRAMEWORK and kind not in self._classes and _is_mutable(kind):
                    self._classes.append(kind)
        elif isinstance(value, FunctionType | _COMPILED) and hasattr(value, "__code__"):
            self._visit_function(value)
        elif isinstance(value, staticmethod | classmethod):
            self._visit(value.__func__, name, mentioned)
        elif isinstance(value, property):
            self._visit(value.fget, name, mentioned)
        elif isinstance(value, functools.partial):
            self._visit((value.func, value.args, *value.keywords.values()), name, mentioned)
        elif isinstance(value, _CACHED):
            self._visit(value.__wrapped__, name, mentioned)
        else:
            self.unknown = self.unknown or name

    def _visit_function(self, function: Any) -> None:
        if id(function) in self._seen:
            return
        self._seen.add(id(function))
        package, *_ = function.__globals__.get("__name__", "").split(".")
        if package == _OUR_PACKAGE:
            return  # Our own wrappers change no result, and the planner's must not be seen.
        self.packages.add(package)
        names = _names_in(function.__code__)
        self.names |= names.mentioned
        if names.imports or names.globals & _DYNAMIC:
            self.unknown = self.unknown or f"what {function.__name__} imports or looks up"
        for name in names.globals:
            self._note(function.__globals__, name, names.mentioned)
        for name in names.tested:
            self._note_tested(function.__globals__, name, names.mentioned)
        cells: tuple[CellType, ...] = function.__closure__ or ()
        for name, cell in zip(function.__code__.co_freevars, cells):
            self._note(cell, name, names.mentioned)
        defaults = (function.__defaults__, *(function.__kwdefaults__ or {}).values())
        self._visit(defaults, f"a default of {function.__name__}", names.mentioned)


def _operators(kind: type) -> set[str]:
    """The methods that Python calls on an instance with no mention of their names."""
    return {"__getattr__", "__getattribute__", "__getitem__"} & vars(kind).keys()


def _is_mutable(kind: type) -> bool:
    return not kind.__flags__ & _IMMUTABLE_TYPE and kind.__module__ != "mlx.core"


def _is_builtin(value: Any) -> bool:
    """A function written in C, and not a method that reads its object."""
    return isinstance(value, BuiltinFunctionType) and isinstance(value.__self__, ModuleType | None)


def snapshot(value: Any) -> Any:
    """A copy of the containers and dataclasses in `value`, which later edits do not reach."""
    if isinstance(value, list) or type(value) is tuple:
        items = [snapshot(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if type(value) is set:
        return set(value)
    if type(value) is dict:
        return {key: snapshot(item) for key, item in value.items()}
    if is_dataclass(value) and not isinstance(value, type) and hasattr(value, "__dict__"):
        twin = copy.copy(value)
        vars(twin).update(snapshot(vars(value)))
        return twin
    return value


def described(value: Any) -> Any:
    """Equal for equal settings, whatever arrays hold. What may change unseen equals nothing."""
    if isinstance(value, CONSTANTS):
        return repr(value)
    if isinstance(value, mx.array):
        return value.shape, str(value.dtype)
    if isinstance(value, (Module, FunctionType, type, _COMPILED, *_INERT)):
        return id(value)  # To hold the object might keep a whole model alive.
    if isinstance(value, list | tuple | set):
        return [described(item) for item in value]
    if isinstance(value, dict):
        return {key: described(item) for key, item in value.items()}
    if is_dataclass(value) and hasattr(value, "__dict__"):
        return described(vars(value))
    return object()


def code_in(value: Any) -> Iterator[Any]:
    """The functions in `value`, and the classes of its dataclasses, as roots of `Surroundings`."""
    if isinstance(value, FunctionType | type | _COMPILED):
        yield value
    elif isinstance(value, list | tuple | set):
        for item in value:
            yield from code_in(item)
    elif type(value) is dict:
        yield from code_in(list(value.values()))
    elif is_dataclass(value):
        yield type(value)
        yield from code_in(getattr(value, "__dict__", None))


_found: dict[tuple[Any, ...], Surroundings] = {}


def surroundings_of(roots: Iterable[Any]) -> Surroundings:
    """Those of a call. They are found anew only after a change, since to check is much quicker."""
    key = tuple(dict.fromkeys(roots))
    found = _found.get(key)
    if found is None or not found.unchanged():
        found = Surroundings(key, methods=["__call__"])
        if len(_found) >= _REMEMBERED:
            _found.clear()
        if not found.unknown:  # That may be a whole model, which must not be kept alive.
            _found[key] = found
    return found
