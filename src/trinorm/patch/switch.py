"""Gives a module a new forward or other method, and takes it back.

The module's class becomes a subclass with the same name. A `forward` set on the instance would instead be a reference
cycle, stay bound to the original in shallow copies and replicas, and collide with offloading hooks.
"""

import functools
import inspect
import types
from collections import defaultdict
from typing import Any

from torch import nn
from torch.compiler import is_compiling

from trinorm.nn.children import is_own_forward
from trinorm.patch.call import Declined
from trinorm.patch.deferral.mode import deferring, switched_call
from trinorm.patch.detours import detour
from trinorm.patch.judge import Judge
from trinorm.patch.recipe import Recipe
from trinorm.patch.run import run, verdict_for_compiler
from trinorm.patch.state import CALLS, CHECK, OPTIONS, OURS, RECIPE, options_of, own_class, recipe_of
from trinorm.patch.summary import FELL_BACK
from trinorm.patch.verify import run_verified
from trinorm.runtime.internals import constant_for_compiler

_OVERRIDDEN = "_trinorm_overridden"
_REPLACED = Declined("its class's method has been replaced since patch")


def switch(module: nn.Module, recipe: Recipe, options: dict[str, Any]) -> None:
    """Options that are not given keep what an earlier call set."""
    if not hasattr(type(module), RECIPE):
        _set_class(module, _switched_class(own_class(module), recipe.signature.method))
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
    for name in OURS:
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
def _switched_class(own: Any, method: str) -> Any:
    original = getattr(own, method)

    def switched_method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling() and deferring.mode is not None:
            return switched_call(switched_method, self, args, kwargs)
        # Another library's wrapper may hold on to this method after the class has been restored.
        recipe, current = self.__dict__.get(RECIPE), getattr(own, method)
        if recipe is None:
            return current(self, *args, **kwargs)
        runner = run_verified if CHECK in self.__dict__ else run
        result = runner(recipe, self, args, kwargs) if current is recipe.signature.function else _REPLACED
        if type(result) is not Declined:
            return result
        if not is_compiling():
            self.__dict__[CALLS][FELL_BACK, result.reason] += 1
        return recipe.fall_back(current, self, args, kwargs, result)

    @constant_for_compiler
    def _trinorm_verdict(self: Any, *constants: Any) -> str:
        return verdict_for_compiler(self, *constants)

    def __reduce_ex__(self: Any, protocol: int) -> Any:
        # Pickle finds a class by its name, and that name leads to `own`.
        reduced = own.__reduce_ex__(self, max(protocol, 2))
        is_ours = len(reduced[1]) == 1 and reduced[1][0] is switched
        return (_new_switched, (own, method), *reduced[2:]) if is_ours else reduced

    def __setstate__(self: Any, held: Any) -> None:
        own.__setstate__(self, held)
        vars(self)[CALLS] = defaultdict(int)
        if isinstance(recipe_of(self), dict):
            vars(self).pop(CHECK, None)
            _recognise_again(self)

    # Libraries choose initializations, weight decay and torch.fx's leaves by a class's name and module.
    names = {"__module__": own.__module__, "__qualname__": own.__qualname__, "__doc__": own.__doc__}
    names["__jit_ignored_attributes__"] = [*getattr(own, "__jit_ignored_attributes__", ()), *OURS]
    methods = {each.__name__: each for each in (_trinorm_verdict, __reduce_ex__, __setstate__)}
    methods |= {method: _as_own(detour(own, original, switched_method), original)}
    switched = _equal_to_own(own.__class__)(own.__name__, (own,), {**names, **methods, RECIPE: None})
    return switched


def _as_own(function: Any, original: Any) -> Any:
    """With the original's signature, source and globals, from which TorchScript then compiles it."""
    namespace = getattr(inspect.unwrap(original), "__globals__", function.__globals__)
    moved = types.FunctionType(function.__code__, namespace, closure=function.__closure__)
    return functools.wraps(original, updated=())(moved)


@functools.cache
def _equal_to_own(metaclass: Any) -> Any:
    """Programs choose weight decay by `type(module) in (nn.LayerNorm, ...)`."""

    def unswitched(cls: Any) -> Any:
        return cls.__bases__[0] if isinstance(cls, type) and RECIPE in vars(cls) else cls

    def __eq__(cls: Any, other: Any) -> bool:
        return unswitched(cls) is unswitched(other)

    def __hash__(cls: Any) -> int:
        return type.__hash__(unswitched(cls))

    is_ours = "_trinorm_equal" in vars(metaclass)
    members = {"__eq__": __eq__, "__hash__": __hash__, "_trinorm_equal": True}
    return metaclass if is_ours else type(metaclass.__name__, (metaclass,), members)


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


def _new_switched(own: Any, method: str = "forward") -> nn.Module:
    """The one name of trinorm's in a pickle of a patched model. It must stay here."""
    return object.__new__(_switched_class(own, method))
