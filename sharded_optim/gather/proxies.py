"""Subclasses of the model's own module classes that send calls and reads to the engine."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import mlx.core as mx
from mlx.nn import Module
from mlx.utils import tree_map

from ..compat.arrays import identity
from ..compat.checkpointing import checkpointed_by
from ..compat.transforms import by_statement, in_backward, tracing
from ..layout.units import Param, modules_of, walk
from ..plan.rules import STATE_KEY
from ..state.guards import guard
from .engine import Engine
from .rebinding import check_rebinding, refusal

_NO_VALUES = (
    "model.parameters() holds placeholders for sharded weights, and they have no values to compute "
    "with or change. Use the weights inside `with optimizer.gathered():`; for a penalty, call "
    "model.parameters() inside the loss; or use stage=1. See docs/recipes.md."
)


class Proxies:
    """Installs one subclass per class, so names, `isinstance` and class patches all hold."""

    def __init__(self, engine: Engine, state: dict[str, Any], check: Callable[[], None]) -> None:
        self.engine, self.model = engine, engine.model
        self._state, self._check = state, check
        # May put real weights in the result of `model.trainable_parameters()`, for a save.
        self.for_save: Callable[[Any], Any] | None = None
        self._read: Callable[[Param], mx.array] = engine.read
        self._guarded = guard(lambda: engine.sync.refuse(ValueError(_NO_VALUES)), has_values=False)
        self._classes: dict[type, type] = {}
        self._modules: list[tuple[Module, type]] = []
        self._below: dict[int, list[Param]] = {}
        params = {(id(p.container), p.key): p for p in engine.store.plan.params}
        for module in {id(m): m for m in modules_of(self.model).values()}.values():
            found = (params.get((id(container), key)) for _, container, key, _ in walk(module))
            below = [param for param in found if param]
            is_block = engine.modules.is_block(module)
            if module is self.model or is_block or any(map(self._is_proxied, below)):
                self._modules.append((module, type(module)))
                self._below[id(module)] = below

    def install(self) -> None:
        for module, base in self._modules:
            if base not in self._classes:
                self._classes[base] = self._subclass(base)
            object.__setattr__(module, "__class__", self._classes[base])
        # A function compiled over `model.state` alone must see all the state change. The tuple
        # hides them from `Module.children`.
        self.model[STATE_KEY] = (self._state,)

    def remove(self) -> None:
        for module, base in self._modules:
            object.__setattr__(module, "__class__", base)
        self.model.pop(STATE_KEY, None)
        self.engine.reset()

    def _is_proxied(self, param: Param) -> bool:
        return param.key in self.engine.modules.proxied.get(id(param.container), ())

    def _is_rebinding(self, param: Param, value: Any) -> bool:
        """Whether `value` may be meant as a placeholder, and not as forward's stand-in weight."""
        return (
            getattr(value, "shape", None) == param.read().shape and not self.engine.calls.under_way
        )

    def shown(self, module: Module, tree: Any, real: bool = False) -> Any:
        """The module's `tree`, with guarded placeholders or, if `real`, gathered weights."""
        if module is self.model:
            self.engine.passes.note_shown()
        below = filter(self._is_proxied, self._below.get(id(module), ()))
        params = {id(param.read()): param for param in below}

        def show(value: Any) -> Any:
            if (param := params.get(id(value))) is None:
                return value
            return self.engine.read(param) if real else self._guarded(value)

        return tree_map(show, tree)

    @contextlib.contextmanager
    def _reading(self, read: Callable[[Param], mx.array]) -> Iterator[None]:
        outer, self._read = self._read, read
        try:
            yield
        finally:
            self._read = outer

    def _update(self, module: Module, base: Any, args: Any, kwargs: Any) -> None:
        """`Module.update`, which may rebind placeholders but not replace them with weights."""
        before = {param: param.read() for param in self._below.get(id(module), [])}
        with self._reading(Param.read):
            base.update(module, *args, **kwargs)
        new = {param: param.read() for param, old in before.items() if param.read() is not old}
        sharded = {param: value for param, value in new.items() if self._is_proxied(param)}
        in_transform = tracing()
        try:
            check_rebinding(before, sharded)
            if module is self.model and new and in_transform:
                self._check()
        except ValueError as error:
            for param, value in before.items():
                param.write(value)
            self.engine.sync.refuse(error)
            return
        for param, value in sharded.items():
            if identity(value) == identity(before[param]) or not in_transform:
                param.write(before[param])
                del new[param]
        if module is self.model and self.engine.tiles:
            self._put_tiles_before_checkpoints()
        root_changed = module is self.model and bool(new)
        self.engine.rebound(root_changed, before)

    def _put_tiles_before_checkpoints(self) -> None:
        """A trainer may have wrapped our classes' calls. That is now for untiled blocks alone."""
        for base, proxy in self._classes.items():
            wrapper = vars(proxy).get("__call__")
            if wrapper and checkpointed_by(wrapper):
                setattr(proxy, "__call__", self._tiled_or(wrapper, base))  # noqa: B010

    def _tiled_or(self, wrapper: Callable[..., Any], base: type) -> Callable[..., Any]:
        def method(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            otherwise = functools.partial(wrapper, module, *args, **kwargs)
            arguments = dict(enumerate(args)) | kwargs
            return self.engine.call(base.__call__, module, arguments, otherwise)

        return method

    def _subclass(self, base: Any) -> type:
        proxies, engine, proxied = self, self.engine, self.engine.modules.proxied

        class Proxy(base):  # type: ignore[misc]
            _proxy_of = base, engine

            def __getitem__(self, key: str) -> Any:
                param = proxied.get(id(self), {}).get(key)
                return proxies._read(param) if param else base.__getitem__(self, key)

            def get(self, key: str, default: Any = None) -> Any:
                return self[key] if key in self else default  # noqa: SIM401

            def __setitem__(self, key: str, value: Any) -> None:
                param = proxied.get(id(self), {}).get(key)
                if not param or proxies._read is Param.read:
                    base.__setitem__(self, key, value)
                elif not proxies._is_rebinding(param, value):
                    engine.assign(param, value)
                elif by_statement():
                    self.update({key: value})
                else:
                    base.__setitem__(self, key, value)

            def __setattr__(self, key: str, value: Any) -> None:
                if param := proxied.get(id(self), {}).get(key):
                    engine.assign(param, value)
                else:
                    base.__setattr__(self, key, value)

            def update(self, *args: Any, **kwargs: Any) -> Any:
                proxies._update(self, base, args, kwargs)
                return self

            def trainable_parameters(self) -> Any:
                if is_root := self is proxies.model:
                    engine.settle()
                tree = proxies.shown(self, base.trainable_parameters(self))
                return proxies.for_save(tree) if is_root and proxies.for_save else tree

            def parameters(self) -> Any:
                # The loss itself may want the weights, for a penalty. A module's call wants
                # placeholders, to pass them through `mx.checkpoint`.
                in_loss = self is proxies.model and bool(engine.backward) and tracing()
                real = in_loss and not (engine.calls.under_way or in_backward())
                return proxies.shown(self, base.parameters(self), real)

            def __repr__(self) -> str:
                with proxies._reading(lambda param: mx.zeros(param.shape, param.dtype)):
                    return str(base.__repr__(self))

            def load_weights(self, file_or_weights: Any, strict: bool = True) -> Any:
                if strict:  # MLX would complain of shapes, which hides the cause.
                    raise refusal("This model")
                return base.load_weights(self, file_or_weights, strict)

            def save_weights(self, file: str) -> NoReturn:
                raise RuntimeError(
                    "This model is sharded, so the file would hold no weights. Call "
                    "optimizer.save_trainable_weights(path) on every rank, or save inside "
                    "`with optimizer.gathered():`."
                )

            def __reduce_ex__(self, protocol: Any) -> NoReturn:
                raise RuntimeError(
                    "A sharded model cannot be copied or pickled. Copy it before you wrap the "
                    "optimizer, or inside `with optimizer.gathered():`."
                )

        def routed(name: str) -> Callable[..., Any]:
            @functools.wraps(getattr(base, name), updated=())
            def method(self: Module, /, *args: Any, **kwargs: Any) -> Any:
                # Looked up at each call: a trainer may patch the class at any time.
                return engine.call(getattr(base, name), self, dict(enumerate(args)) | kwargs)

            return method

        holds_weights = any(kind is base and id(m) in proxied for m, kind in self._modules)
        for name in dir(base):
            # Such as `Embedding.as_linear`.
            extra = holds_weights and not name.startswith("_") and not hasattr(Module, name)
            if (extra or name == "__call__") and inspect.isfunction(
                inspect.getattr_static(base, name)
            ):
                setattr(Proxy, name, routed(name))
        for name in ("__name__", "__qualname__", "__module__", "__doc__"):
            setattr(Proxy, name, getattr(base, name))
        return Proxy


def engine_of(model: Module) -> Engine | None:
    """None unless the model is sharded at stage 2 or 3."""
    proxy_of = getattr(type(model), "_proxy_of", None)
    engine: Engine | None = proxy_of[1] if proxy_of else None
    return engine


def as_call_of(model: Module, function: Callable[[], Any]) -> Any:
    """Run `function`, which uses the model's parts, as if it were the model's own call."""
    engine = engine_of(model)
    return engine.call(lambda _: function(), model, {}) if engine else function()
