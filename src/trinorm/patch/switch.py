"""Gives a module a new forward, and takes it back.

The module's class becomes a subclass with the same name. A `forward` set on the instance would instead be a reference
cycle, stay bound to the original in shallow copies and replicas, and collide with offloading hooks.
"""

import functools
import types
from collections import defaultdict
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling

from trinorm.nn.children import is_own_forward
from trinorm.patch.judge import Judge
from trinorm.patch.recipe import Kind, Recipe
from trinorm.patch.small_norms import with_shortcut
from trinorm.patch.state import CALLS, FUSED, OPTIONS, RECIPE, options_of, own_class, recipe_of

_OVERRIDDEN = "_trinorm_overridden"


def switch(module: nn.Module, recipe: Recipe, options: dict[str, Any]) -> None:
    """Options that are not given keep what an earlier call set."""
    if not hasattr(type(module), RECIPE):
        _set_class(module, _switched_class(own_class(module)))
    if recipe_of(module) != recipe:
        vars(module)[RECIPE] = recipe
    options = {**options_of(module), **{name: value for name, value in options.items() if value is not None}}
    vars(module)[OPTIONS] = {name: options[name] for name in recipe.options if name in options}
    vars(module).setdefault(CALLS, defaultdict(int))


def override(module: nn.Module, options: dict[str, str]) -> None:
    """Set attributes of one of trinorm's own modules until it is restored."""
    for name, value in options.items():
        vars(module).setdefault(_OVERRIDDEN, {}).setdefault(name, getattr(module, name))
        setattr(module, name, value)


def restore(module: nn.Module) -> None:
    vars(module).update(vars(module).pop(_OVERRIDDEN, {}))
    # Where FSDP has since derived a class from ours, that class stays, and with no recipe it runs the own forward.
    for name in (RECIPE, OPTIONS, CALLS):
        vars(module).pop(name, None)
    if own_class(module) is not type(module):
        _set_class(module, own_class(module))


def _set_class(module: nn.Module, cls: Any) -> None:
    # Accelerate's hook calls the bound method that it found, and puts that back on the instance when it is removed.
    for name in ("forward", "_old_forward"):
        if is_own_forward(module, vars(module).get(name)):
            vars(module)[name] = types.MethodType(cls.forward, module)
    module.__class__ = cls


@functools.cache
def _switched_class(own: Any) -> Any:
    @functools.wraps(own.forward, updated=())
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Another library's wrapper may hold on to this method after the class has been restored.
        recipe = self.__dict__.get(RECIPE)
        if recipe is None:
            return own.forward(self, *args, **kwargs)
        result = recipe.run(self, args, kwargs)
        is_declined = isinstance(result, str)
        if not is_compiling():
            self.__dict__[CALLS][result if is_declined else FUSED] += 1
        return recipe.fall_back(own.forward, self, args, kwargs) if is_declined else result

    @torch.compiler.assume_constant_result
    def _trinorm_manner(self: Any, kind: Kind) -> Any:
        """`Recipe.manner`, which the compiler calls for real instead of tracing it."""
        return self._trinorm_recipe.manner(self, kind)

    def __reduce_ex__(self: Any, protocol: int) -> Any:
        # Pickle finds a class by its name, and that name leads to `own`.
        reduced = own.__reduce_ex__(self, max(protocol, 2))
        return (_new_switched, (own,), *reduced[2:]) if reduced[1] == (switched,) else reduced

    def __setstate__(self: Any, held: Any) -> None:
        own.__setstate__(self, held)
        vars(self)[CALLS] = defaultdict(int)
        if isinstance(recipe_of(self), dict):
            _recognise_again(self)

    # Libraries choose initializations, weight decay and torch.fx's leaves by a class's name and module.
    names = {"__module__": own.__module__, "__qualname__": own.__qualname__, "__doc__": own.__doc__}
    methods = {each.__name__: each for each in (_trinorm_manner, __reduce_ex__, __setstate__)}
    switched = type(own)(
        own.__name__, (own,), {**names, **methods, "forward": with_shortcut(own.forward, forward), RECIPE: None}
    )
    return switched


def _recognise_again(module: nn.Module) -> None:
    """A pickle has a dictionary for each recipe, which its modules share. The first release's hold the options."""
    stored = vars(module).pop(RECIPE)
    # In a cycle of references, a child can still be empty.
    is_whole = all(child is None or vars(child) for child in module._modules.values())
    verdict = stored.setdefault("judge", Judge()).verdict(module) if is_whole else None
    if isinstance(verdict, Recipe):
        switch(module, verdict, stored)
    else:
        restore(module)


def _new_switched(own: Any) -> nn.Module:
    """The one name of trinorm's in a pickle of a patched model. It must stay here."""
    return object.__new__(_switched_class(own))
