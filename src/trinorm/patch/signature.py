"""A forward's arguments, and the flags with which the folding models choose among their own implementations."""

import inspect
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import nn

from trinorm.patch.probe import Unfit

# Each with the value that selects plain PyTorch.
CUEQUIVARIANCE_FLAGS = {
    "use_kernels": False,
    "use_cuequiv_mul": False,
    "use_cuequiv_attn": False,
    "use_cueq_triangle_kernels": False,
    "use_cuequivariance_attention": False,
    "use_cuequivariance_multiplicative_update": False,
}
KERNEL_FLAGS = {
    **CUEQUIVARIANCE_FLAGS,
    "use_deepspeed_evo_attention": False,
    "use_lma": False,
    "use_memory_efficient_kernel": False,
    "use_triton_triangle_kernels": False,
    "triangle_attention": "torch",
    "triangle_multiplicative": "torch",
}
# A probe takes a model's chunked path, in one chunk.
PROBED_CHUNK = 1 << 16

Flags = tuple[tuple[str, Any], ...]


class Signature(NamedTuple):
    names: tuple[str, ...]
    defaults: dict[str, Any]
    inputs: tuple[str, ...]  # the tensors, which come first
    chunks: tuple[str, ...]  # they change no value, but may change the result's dtype
    switches: tuple[str, ...]  # true or false, with a meaning that the recipe knows
    unknown: tuple[str, ...]  # they must stay at their defaults
    takes_any_keyword: bool

    @classmethod
    def of(cls, twin: nn.Module, inputs: int, switches: Iterable[str] = ()) -> "Signature":
        """With at most this many tensors."""
        parameters = list(inspect.signature(twin.forward).parameters.values())
        named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        if not named or named[0] is not parameters[0]:
            raise Unfit("its forward does not name its input")
        names = tuple(each.name for each in named)
        chunks = tuple(name for name in names[1:] if "chunk" in name)
        switches = tuple(name for name in names[1:] if name in switches)
        rest = [name for name in names if name not in (*chunks, *switches, *KERNEL_FLAGS)]
        tensors = tuple(name for name in names[:inputs] if name in rest)
        defaults = {each.name: each.default for each in named if each.default is not each.empty}
        takes_any_keyword = any(each.kind is each.VAR_KEYWORD for each in parameters)
        return cls(names, defaults, tensors, chunks, switches, tuple(rest[len(tensors) :]), takes_any_keyword)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
        """Every argument by name, or None if the call is malformed."""
        if len(args) > len(self.names):
            return None
        given = dict(zip(self.names[: len(args)], args, strict=True))
        for name in kwargs:
            if name in given or not (name in self.names or self.takes_any_keyword):
                return None
        given = {**self.defaults, **given, **kwargs}
        return given if all(name in given for name in self.names) else None

    def objection(self, given: dict[str, Any], ignored: tuple[str, ...] = ()) -> str | None:
        for name in self.unknown:
            if name not in self.defaults or given[name] is not self.defaults[name]:
                return f"it is given {name}, whose effect is unknown"
        if len(given) > len(self.names) and any(name not in self.names + ignored for name in given):
            return "it is given a keyword whose effect is unknown"
        return None

    def flags(self, given: dict[str, Any]) -> Flags:
        """Those of a probe that takes this call's path, with no other library's kernels."""
        chunks = [(name, None if given[name] is None else PROBED_CHUNK) for name in self.chunks]
        return (*chunks, *[(name, bool(given[name])) for name in self.switches])
