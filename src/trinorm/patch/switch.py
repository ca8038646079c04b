"""Gives a module a new forward, and takes it back.

The module's class becomes a subclass with the same name. A `forward` set on the instance would instead be a reference
cycle, stay bound to the original in shallow copies and replicas, and collide with offloading hooks.
"""

import functools
from typing import Any

import torch
from torch import nn

from trinorm.patch.recipe import Kind, Recipe

RECIPE = "_trinorm_recipe"
_OVERRIDDEN = "_trinorm_overridden"


def switch(module: nn.Module, recipe: Recipe) -> None:
    if not hasattr(type(module), RECIPE):
        module.__class__ = _switched_class(own_class(module))
    if recipe_of(module) != recipe:
        vars(module)[RECIPE] = recipe


def override(module: nn.Module, options: dict[str, str]) -> None:
    """Set attributes of one of trinorm's own modules until it is restored."""
    for name, value in options.items():
        vars(module).setdefault(_OVERRIDDEN, {}).setdefault(name, getattr(module, name))
        setattr(module, name, value)


def restore(module: nn.Module) -> None:
    vars(module).update(vars(module).pop(_OVERRIDDEN, {}))
    # Where FSDP has since derived a class from ours, that class stays, and with no recipe it runs the own forward.
    vars(module).pop(RECIPE, None)
    if own_class(module) is not type(module):
        module.__class__ = own_class(module)


def recipe_of(module: nn.Module) -> Recipe | None:
    return vars(module).get(RECIPE)


def own_class(module: nn.Module) -> Any:
    current = type(module)
    return current.__bases__[0] if RECIPE in vars(current) else current


@functools.cache
def _switched_class(own: Any) -> Any:
    @functools.wraps(own.forward, updated=())
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # An offloading hook may hold on to this method after the class has been restored.
        recipe = getattr(self, RECIPE, None)
        result = None if recipe is None else recipe.run(self, args, kwargs)
        return own.forward(self, *args, **kwargs) if result is None else result

    @torch.compiler.assume_constant_result
    def _trinorm_manner(self: Any, kind: Kind) -> Any:
        """`Recipe.manner`, which the compiler calls for real instead of tracing it."""
        return self._trinorm_recipe.manner(self, kind)

    def __reduce_ex__(self: Any, protocol: int) -> Any:
        # Pickle finds a class by its name, and that name leads to `own`.
        reduced = own.__reduce_ex__(self, max(protocol, 2))
        return (_new_switched, (own,), *reduced[2:]) if reduced[1] == (switched,) else reduced

    # Libraries choose initializations, weight decay and torch.fx's leaves by a class's name and module.
    names = {"__module__": own.__module__, "__qualname__": own.__qualname__, "__doc__": own.__doc__}
    methods = {"forward": forward, "_trinorm_manner": _trinorm_manner, "__reduce_ex__": __reduce_ex__}
    switched = type(own)(own.__name__, (own,), {**names, **methods, RECIPE: None})
    return switched


def _new_switched(own: Any) -> nn.Module:
    """Pickled models refer to this function by its name."""
    return object.__new__(_switched_class(own))
