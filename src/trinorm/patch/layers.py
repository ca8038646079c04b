"""The recipe of a module that consists of norms and linear maps, whose weights go to one operation."""

import contextlib
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from trinorm.nn.children import is_dropping, unadapted, with_adapters
from trinorm.ops.arguments import FLOAT_DTYPES
from trinorm.patch import state
from trinorm.patch.outline import Outline
from trinorm.patch.probe import Inputs, Probe, Unfit, by_reference, call_for_tensor, overall_error
from trinorm.patch.recipe import NEEDS_GRADIENT, NOT_PLAIN, OTHER_RESULT, OTHER_SHAPES, Kind, Recipe, autocast_dtype
from trinorm.patch.signature import Flags, Signature
from trinorm.runtime.torch.tracing import PLAIN_TYPES

# The first probe judged the formula. This tells another one from the rounding of 16 bits.
_OBSERVED_TOLERANCE = 0.1


class Source(NamedTuple):
    """A part's weight and bias. Where there are several roles, each has an equal block of their rows."""

    path: str
    weight: str
    bias: str | None
    roles: tuple[str, ...]


class Ready(NamedTuple):
    weights: dict[str, Tensor]
    dtype: torch.dtype  # of the module's own result

    def needs_gradient(self, *inputs: Tensor | None) -> bool:
        tensors = (*inputs, *self.weights.values())
        return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)


@dataclass(frozen=True)
class LayersRecipe(Recipe):
    """The module's forward takes an input, perhaps a mask, and flags."""

    takes_pairs: ClassVar[bool]  # the input is [..., N, N, C], and the mask has both Ns
    switches: ClassVar[tuple[str, ...]] = ()  # the flags that `keywords` reads

    formula: dict[str, Any]  # the operation's keyword arguments
    width: int
    sources: tuple[Source, ...]
    signature: Signature
    outline: Outline
    dropouts: tuple[str, ...] = ()  # the paths of parts that must be idle

    @staticmethod
    @abstractmethod
    def operation(x: Tensor, weights: dict[str, Tensor], mask: Tensor | None, **keywords: Any) -> Tensor: ...

    def keywords(self, given: Inputs) -> dict[str, Any] | str:
        """The operation's keyword arguments for a call with these flags, or why there are none."""
        return self.formula

    def through_children(self, given: Inputs) -> dict[str, Any]:
        """The flags to change, so that the module's own forward calls its children and needs no other package."""
        return {}

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | str:
        given = self.signature.bind(args, kwargs)
        if given is None:
            return "the call does not fit its signature"
        keywords = self.signature.objection(given) or self.keywords(given)
        if isinstance(keywords, str):
            return keywords
        x, mask = self.tensors(given)
        ready = self.prepare(module, x, mask, self.probed_flags(given))
        if isinstance(ready, str):
            return ready
        if keywords.get("inplace") and ready.needs_gradient(x, mask):
            return NEEDS_GRADIENT
        y = self.operation(x, ready.weights, mask, **keywords, **state.options_of(module))
        # The probe saw neither flag, and with either the result has the input's dtype.
        is_flagged = keywords.get("inplace") or (keywords.get("add_input") and not self.formula.get("add_input"))
        return y if y.dtype == ready.dtype or is_flagged else y.to(ready.dtype)

    def probed_flags(self, given: dict[str, Any]) -> Flags:
        return self.signature.flags(given)

    def prepare(self, module: Any, x: Any, mask: Any, flags: Flags = ()) -> Ready | str:
        """What the operation needs for this call, or why it cannot serve."""
        if x is None or type(x) not in PLAIN_TYPES or type(mask) not in PLAIN_TYPES or x.is_nested:
            return NOT_PLAIN
        if not self._fits(x, mask):
            return OTHER_SHAPES
        parts = self.outline.untouched_parts(module, x.device)
        if isinstance(parts, str):
            return parts
        for path in self.dropouts:
            if is_dropping(parts[path]):
                return "its dropout is on"
        gathered = gather(parts, self.sources)
        if isinstance(gathered, str):
            return gathered
        weights, dtypes = gathered
        masking = None if mask is None else mask.dtype
        kind = (x.device, autocast_dtype(x), module.training, flags, x.dim(), masking, x.dtype, *dtypes)
        dtype = module._trinorm_manner(kind)
        return dtype if isinstance(dtype, str) else Ready(weights, dtype)

    def fall_back(self, forward: Any, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = self.signature.bind(args, kwargs)
        changes = {} if given is None else self.through_children(given)
        if given is None or not changes:
            return forward(module, *args, **kwargs)
        with _mixing_dtypes(self.tensors(given)[0]):
            return self.call_changed(forward, module, given, changes)

    def call_changed(self, forward: Any, module: nn.Module, given: Inputs, changes: dict[str, Any]) -> Any:
        return forward(module, **{**given, **changes})

    def observe(self, module: nn.Module, kind: Kind) -> torch.dtype | str:
        """The dtype of the module's result, if its products have the operation's."""
        device, autocast, _, flags, rank, masking, dtype, *weight_dtypes = kind
        if not {dtype, *weight_dtypes} <= {*FLOAT_DTYPES, None}:
            return "an input or a weight is not a float of 16 bits or more"
        products = dtype if autocast is None or dtype == torch.float64 else autocast
        probe = Probe(device)
        leading = (1,) * (rank - 3) + (4, 4)[: rank - 1]
        x = probe.normal(*leading, self.width).to(dtype)
        mask = None if masking is None else torch.ones(leading, dtype=masking, device=device)
        inputs = {**self.inputs(x, mask), **dict(flags)}
        twin, seen = probe.stand_in(module, None), set()
        for source in self.sources:
            if getattr(layer := twin.get_submodule(source.path), source.weight).dim() == 2:
                layer.register_forward_hook(lambda layer, args, y: seen.add(y.dtype))
        try:
            y = call_for_tensor(twin, inputs)
        except Unfit:
            # Boltz in plain bf16 runs only with `use_kernels`, so there is no dtype to keep.
            return products  # type: ignore[no-any-return]
        is_same = seen <= {products} and overall_error(y, self.define(twin, inputs)) <= _OBSERVED_TOLERANCE
        return y.dtype if is_same else OTHER_RESULT

    def define(self, twin: nn.Module, inputs: Inputs) -> Tensor:
        """The result by the operation's reference."""
        weights: Any = gather({source.path: twin.get_submodule(source.path) for source in self.sources}, self.sources)[
            0
        ]
        x, mask = self.tensors(inputs)
        keywords: Any = self.keywords(inputs)
        return by_reference(self.operation, x, weights, mask, **keywords)

    def tensors(self, given: Inputs) -> tuple[Any, Any]:
        names = self.signature.inputs
        return given[names[0]], given.get(names[1]) if len(names) > 1 else None

    def inputs(self, x: Tensor, mask: Tensor | None) -> dict[str, Any]:
        return dict(zip(self.signature.inputs, (x, mask), strict=False))

    def _fits(self, x: Tensor, mask: Tensor | None) -> bool:
        shape, whole = tuple(x.shape), 2 if self.takes_pairs else 0
        if len(shape) <= whole or shape[-1] != self.width or (whole and shape[-3] != shape[-2]):
            return False
        if mask is None or (given := tuple(mask.shape)) == shape[:-1]:
            return True
        if not whole <= len(given) < len(shape) or (whole and given[-2:] != shape[-3:-1]):
            return False
        sizes = shape[len(shape) - 1 - len(given) : -1]
        return all(size == 1 or size == full for size, full in zip(given, sizes, strict=True))


def gather(parts: Mapping[str, Any], sources: Iterable[Source]) -> tuple[dict[str, Tensor], list[Any]] | str:
    """The weights and biases by role, adapters included, and the dtypes they are stored in. Or why there are none."""
    weights: dict[str, Tensor] = {}
    dtypes = []
    for path, weight_name, bias_name, roles in sources:
        layer = part = parts[path]
        # Attribute look-up on a module is slow, and a block makes sixty of them.
        held = part.__dict__
        if held["_modules"]:
            held = (layer := unadapted(part)).__dict__
        weight, bias = held["_parameters"].get(weight_name), held["_parameters"].get(bias_name)
        if weight is None:
            weight = getattr(layer, weight_name)
        if bias is None and bias_name:
            bias = getattr(layer, bias_name)
        if weight is None or type(weight) not in PLAIN_TYPES or type(bias) not in PLAIN_TYPES:
            return NOT_PLAIN
        dtypes += [weight.dtype, None if bias is None else bias.dtype]
        if layer is not part:
            adapted = with_adapters(part, weight, bias)
            if isinstance(adapted, str):
                return f"its child {path} {adapted}"
            weight, bias = adapted
        if len(roles) > 1:
            _deal(weights, roles, "_weight", weight)
            _deal(weights, roles, "_bias", bias)
        else:
            weights[roles[0] + "_weight"] = weight
            if bias is not None:
                weights[roles[0] + "_bias"] = bias
    return weights, dtypes


def _deal(weights: dict[str, Tensor], roles: tuple[str, ...], suffix: str, joined: Tensor | None) -> None:
    if joined is not None:
        for role, rows in zip(roles, joined.chunk(len(roles)), strict=True):
            weights[role + suffix] = rows


def _mixing_dtypes(x: Any) -> contextlib.AbstractContextManager[Any]:
    """Boltz's plain path widens a tensor on the way, and its 16-bit weights take that only under autocast."""
    if type(x) is Tensor and x.is_cuda and x.dtype.itemsize == 2 and autocast_dtype(x) is None:
        return torch.autocast("cuda", x.dtype)
    return contextlib.nullcontext()
