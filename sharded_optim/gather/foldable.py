"""Running a model's forward passes side by side, and finding out first whether they may."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from mlx.nn import Module

from ..layout.surroundings import code_in, surroundings_of
from ..layout.units import modules_of
from .functional.blueprint import Blueprint, plain_class
from .functional.effects import Effects
from .proxies import engine_of

T = TypeVar("T")


def tile_tokens_of(model: Module) -> int | None:
    engine = engine_of(model)
    return engine.store.plan.tile_tokens if engine else None


def side_by_side(model: Module, passes: Sequence[Callable[[], T]]) -> list[T]:
    """Inside `as_call_of`: the results of `passes`, which open each of the model's units once."""
    engine = engine_of(model)
    if engine is None or len(passes) == 1:
        return [one() for one in passes]
    return engine.fold.run(passes)


def why_not_side_by_side(model: Module, forward: Callable[[], object]) -> str:
    """Empty if they may. `forward` calls the model on a few tokens, and is never evaluated.

    Every block must be tiled, or the activations of all the passes would be held. And a pass must
    leave nothing on the model or in a global, where another would find it in the place of its own.
    """
    engine = engine_of(model)
    if engine is None or engine.tiles is None or not engine.modules.has_blocks:
        return "it has no blocks to tile"
    modules = list(modules_of(engine.model).values())
    held = [(module, dict(dict.items(module)), dict(vars(module))) for module in modules]
    code = [*map(plain_class, modules), *code_in([attributes for *_, attributes in held])]
    surroundings = surroundings_of(code)
    if surroundings.unknown:
        return f"it reads `{surroundings.unknown}`, which may change unseen"
    engine.settle()
    blueprint = Blueprint(engine.model)
    effects = Effects(engine.model, blueprint, blueprint.pop_arrays(), surroundings, may_draw=True)
    engine.tiles.always_notes_obstacles = True
    try:
        with engine.store.comm.chain.aside(), engine.calls.calling(engine.model, []):
            forward()
        effect = effects.found()
    finally:
        engine.tiles.always_notes_obstacles = False
        engine.reset()
        effects.undo()
        for module, entries, attributes in held:
            dict.clear(module)
            dict.update(module, entries)
            vars(module).clear()
            vars(module).update(attributes)
    if engine.tiles.obstacles:
        unit, obstacle = next(iter(engine.tiles.obstacles.items()))
        return f"{unit} is not tiled: {obstacle}"
    return effect
