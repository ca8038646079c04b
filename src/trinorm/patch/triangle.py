"""Runs a model's triangle module on trinorm's kernels, with the module's own signature and in-place flags."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module

from trinorm.ops.triangle_multiply import reference
from trinorm.ops.triangle_multiply.api import triangle_multiply
from trinorm.ops.triangle_multiply.checks import FLOAT_DTYPES
from trinorm.ops.triangle_multiply.spec import Options
from trinorm.ops.triangle_multiply.weights import TriangleWeights, flatten
from trinorm.patch import state
from trinorm.patch.probe import Probe, Unfit, call
from trinorm.patch.recipe import Kind, Recipe, autocast_dtype
from trinorm.runtime.tracing import PLAIN_TYPES

# The arguments that choose among a model's own implementations, or ask for the result in place.
FLAGS = frozenset(
    {
        "inplace_safe",
        "_add_with_inplace",
        "_inplace_chunk_size",
        "use_kernels",
        "use_cueq_triangle_kernels",
        "use_triton_triangle_kernels",
        "use_cuequivariance_multiplicative_update",
        "triangle_multiplicative",
    }
)


class Source(NamedTuple):
    """A child's weight and bias. Where there are several roles, each has an equal block of their rows."""

    child: str
    weight: str
    bias: str | None
    roles: tuple[str, ...]


class Snapshot(NamedTuple):
    """A module as the probe saw it."""

    cls: type[nn.Module]
    settings: tuple[tuple[str, Any], ...]
    empty_parameters: tuple[str, ...]

    def still_describes(self, module: nn.Module) -> bool:
        for name, value in self.settings:
            if name not in module.__dict__ or module.__dict__[name] != value:
                return False
        return all(module._parameters[name] is None for name in self.empty_parameters)


class InPlace(NamedTuple):
    """Whether `inplace_safe` overwrites the input, with the update alone and with `_add_with_inplace`."""

    with_update: bool
    with_sum: bool


@dataclass(frozen=True)
class TriangleRecipe(Recipe):
    direction: str
    gate: str
    eps: float
    width: int
    sources: tuple[Source, ...]
    own: Snapshot
    children: tuple[tuple[str, Snapshot], ...]
    arguments: tuple[str, ...]  # the input, then the mask if there is one, then the flags
    defaults: dict[str, Any]
    in_place: InPlace | None = None  # None where no probe has shown what the flags do
    precision: str | None = None
    memory: str | None = None

    @property
    def description(self) -> str:
        options = [f"{name}={value}" for name in ("precision", "memory") if (value := getattr(self, name))]
        return ", ".join(["triangle_multiply", self.direction, *options])

    def run(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        given = self._bind(args, kwargs)
        if given is None or not self._is_untouched(module):
            return None
        x, mask = given[self.arguments[0]], given[self.arguments[1]] if len(self.arguments) > 1 else None
        held = self._tensors(module)
        if x is None or any(type(tensor) not in PLAIN_TYPES for tensor in (x, mask, *held)):
            return None
        if x.dim() < 3 or x.shape[-1] != self.width or x.shape[-3] != x.shape[-2] or not _mask_fits(mask, x):
            return None

        add_input = inplace = False
        # Given cuEquivariance's kernels, OpenFold 3 returns the update alone, whatever the flags.
        if given.get("inplace_safe") and not given.get("use_cueq_triangle_kernels"):
            # What OpenFold 2 does with both of these is something that no probe can see without cuEquivariance.
            if self.in_place is None or given.get("use_cuequivariance_multiplicative_update"):
                return None
            add_input = bool(given.get("_add_with_inplace"))
            # Protenix on cuEquivariance keeps its input, which a caller who does the adding still needs.
            keeps_input = given.get("triangle_multiplicative") == "cuequivariance"
            inplace = self.in_place.with_sum if add_input else self.in_place.with_update and not keeps_input
        if inplace and torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, mask, *held)):
            return None

        kind = (x.device, autocast_dtype(x), x.dtype, *(None if t is None else t.dtype for t in (mask, *held)))
        if not module._trinorm_manner(kind):
            return None
        return triangle_multiply(
            x,
            self._weights(held),
            mask,
            direction=self.direction,
            gate=self.gate,
            eps=self.eps,
            add_input=add_input,
            inplace=inplace,
            precision=self.precision,
            memory=self.memory,
        )

    def observe(self, module: nn.Module, kind: Kind) -> bool:
        """Whether the module's result has the dtype that `triangle_multiply` gives."""
        device, autocast, dtype, mask_dtype, *weight_dtypes = kind
        if not {dtype, *weight_dtypes} <= {*FLOAT_DTYPES, None}:
            return False
        probe = Probe(device)
        x = probe.normal(1, 3, 3, self.width).to(dtype)
        mask = None if mask_dtype is None else torch.ones(1, 3, 3, dtype=mask_dtype, device=device)
        try:
            with torch.autocast(device.type, autocast, enabled=autocast is not None, cache_enabled=False):
                y = call(probe.stand_in(module, None), x, *[mask][: len(self.arguments) - 1])
        except Unfit:
            # Boltz in plain bf16 runs only with `use_kernels`, so there is no dtype to keep.
            return True
        return y.dtype == (dtype if autocast is None or dtype == torch.float64 else autocast)

    def define(self, x: Tensor, module: nn.Module, mask: Tensor | None) -> Tensor:
        """The update by the reference, in the dtype of `x`."""
        options = Options(
            incoming=self.direction == "incoming",
            gate_before=self.gate == "before",
            eps=self.eps,
            add_input=False,
            arithmetic="float64" if x.dtype == torch.float64 else "float32",
            out_dtype=x.dtype,
            low_memory=False,
        )
        return reference.triangle_multiply(x, mask, flatten(self._weights(self._tensors(module))), options)

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
        """Every argument by name. None if the call is malformed, or sets an argument whose effect is unknown."""
        if len(args) > len(self.arguments) or any(name not in self.arguments[len(args) :] for name in kwargs):
            return None
        given = {**self.defaults, **dict(zip(self.arguments[: len(args)], args, strict=True)), **kwargs}
        if len(given) != len(self.arguments):
            return None
        if any(name not in FLAGS and given[name] is not self.defaults[name] for name in self.arguments[2:]):
            return None
        return given

    def _is_untouched(self, module: nn.Module) -> bool:
        """Whether the children's forwards may be skipped: nobody has replaced, wrapped or hooked one."""
        if (
            len(every_module._global_forward_hooks) > 0
            or len(every_module._global_forward_pre_hooks) > 0
            or len(every_module._global_backward_hooks) > 0
            or len(every_module._global_backward_pre_hooks) > 0
        ):
            return False
        for name, snapshot in self.children:
            child: Any = module._modules.get(name)
            if type(child) is not snapshot.cls or state.is_intercepted(child) or not snapshot.still_describes(child):
                return False
        return self.own.still_describes(module)

    def _tensors(self, module: nn.Module) -> list[Any]:
        """Each source's weight and bias in turn."""
        return [
            None if name is None else getattr(module._modules[source.child], name)
            for source in self.sources
            for name in (source.weight, source.bias)
        ]

    def _weights(self, held: list[Any]) -> TriangleWeights:
        named = {}
        for index, source in enumerate(self.sources):
            for suffix, tensor in (("_weight", held[2 * index]), ("_bias", held[2 * index + 1])):
                if tensor is not None:
                    blocks = tensor.chunk(len(source.roles)) if len(source.roles) > 1 else (tensor,)
                    for role, block in zip(source.roles, blocks, strict=True):
                        named[role + suffix] = block
        return TriangleWeights(**named)


def _mask_fits(mask: Tensor | None, x: Tensor) -> bool:
    if mask is None:
        return True
    pairs = x.shape[:-1]
    if not 2 <= mask.dim() <= len(pairs) or mask.shape[-2:] != pairs[-2:]:
        return False
    return all(size == 1 or size == full for size, full in zip(mask.shape, pairs[-mask.dim() :], strict=True))
