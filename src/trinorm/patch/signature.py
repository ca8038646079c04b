"""A method's arguments, and the flags with which models choose among their own implementations."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from trinorm.patch.call import Inputs
from trinorm.patch.proof.unfit import Unfit


class KernelFlag(NamedTuple):
    """An argument that changes how a model computes a layer, and not what. A proof takes the plain path."""

    name: str
    plain: Any = False
    cuequivariance: Any = None  # the value that selects that package, if any does
    # What a triangle update then makes of `inplace_safe`: it is "ignored", or the result is a "new tensor".
    in_place: str | None = None


class Missing:
    """The default of an argument that has none."""


class Signature(NamedTuple):
    method: str
    function: Callable[..., Any]
    positional: tuple[str, ...]
    defaults: dict[str, Any]  # of every named argument
    inputs: tuple[str, ...]  # the leading arguments that are not flags
    chunks: tuple[str, ...]
    kernels: tuple[KernelFlag, ...]
    takes_any_keyword: bool
    declared: tuple[Any, ...]  # the function that has the defaults, and those as they were

    @classmethod
    def of(cls, method: str, function: Any, shown: Any, inputs: int, kernels: Iterable[KernelFlag]) -> "Signature":
        """With at most this many inputs. `shown` is the function, or the one that its decorator hides."""
        parameters = list(inspect.signature(shown).parameters.values())[1:]
        named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        if not named or named[0] is not parameters[0]:
            raise Unfit(f"its {method} does not name its input")
        defaults = {each.name: Missing() if each.default is each.empty else each.default for each in named}
        flags = {flag.name: flag for flag in kernels if flag.name in defaults}
        chunks = tuple(name for name in list(defaults)[1:] if "chunk" in name and name not in flags)
        leading = [name for name, default in defaults.items() if default is None or isinstance(default, Missing)]
        return cls(
            method,
            function,
            tuple(each.name for each in named if each.kind is each.POSITIONAL_OR_KEYWORD),
            {name: _MISSING if isinstance(default, Missing) else default for name, default in defaults.items()},
            tuple(name for name in list(defaults)[:inputs] if name in leading and name not in (*chunks, *flags)),
            chunks,
            tuple(flags.values()),
            any(each.kind is each.VAR_KEYWORD for each in parameters),
            (inner := inspect.unwrap(shown), inner.__defaults__, dict(inner.__kwdefaults__ or {})),
        )

    def is_outdated(self) -> bool:
        function, positional, keyword_only = self.declared
        return function.__defaults__ is not positional or (function.__kwdefaults__ or {}) != keyword_only

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
        """Every argument by name, in one order. None if there are too many, or one comes twice."""
        if len(args) > len(self.positional):
            return None
        given = self.defaults.copy()
        for index, value in enumerate(args):
            given[self.positional[index]] = value
        if kwargs:
            given.update(kwargs)
            if len(given) > len(self.defaults) and not self.takes_any_keyword:
                return None
            for name in self.positional[: len(args)]:
                if name in kwargs:
                    return None
        return given

    def on_cuequivariance(self, given: Inputs) -> list[KernelFlag]:
        return [flag for flag in self.kernels if flag.cuequivariance and given[flag.name] == flag.cuequivariance]


_MISSING = Missing()
