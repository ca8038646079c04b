"""LayerNorm and RMSNorm over the trailing dimensions."""

import dataclasses
import inspect
import itertools
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from trinorm.ops.norm.api import layer_norm, rms_norm
from trinorm.ops.norm.small_calls import HAS_RMS_KERNEL, is_small
from trinorm.patch import state
from trinorm.patch.probe import Inputs, Probe, Unfit, by_reference, call_for_tensor, error, require_dense_tensors
from trinorm.patch.recipe import (
    CHANGED,
    NOT_PLAIN,
    OTHER_RESULT,
    OTHER_SHAPES,
    Kind,
    Recipe,
    Recogniser,
    autocast_dtype,
)
from trinorm.runtime.torch.tracing import PLAIN_TYPES

COMPILED = "the compiler fuses its code with the residual sum and the casts around it"
OTHER_ARGUMENTS = "the call does not fit its signature"
OTHER_DTYPES = "an input or a weight is not a float of 16 bits or more"
OTHER_ORDER = "its result keeps an order in memory that the kernels do not write"

# Unbiased variance, the nearest look-alike, is off by 1 / (2 * width).
TOLERANCE = 1e-5
# Channels-first and grouped norms agree with these at some ranks only.
_LEADING_SHAPES = ((24,), (4, 6), (2, 3, 4), (2, 2, 3, 2))
# For a module that has neither a weight nor a width. No grouping of channels leaves both whole.
_FREE_WIDTHS = (40, 96)
# For a module that has its epsilon in its code.
_USUAL_EPSILONS = (1e-5, 1e-6, 1e-8, 1e-12)


class Manner(NamedTuple):
    """What a module's own forward does with one device, set of dtypes and autocast state."""

    out_dtype: torch.dtype
    eps: float
    keeps_strides: bool  # element-wise code keeps its input's order in memory, and its callers may `view` the result
    keeps_channels_last: bool


@dataclass(frozen=True)
class NormRecipe(Recipe):
    center: bool
    shape: tuple[int, ...] | None  # None for the last dimension, whatever its width
    weight: str | None  # the names of the module's tensors
    bias: str | None
    weight_offset: float
    eps: float | None  # None where it follows the dtype
    input_name: str
    settings: dict[str, Any]
    empty_parameters: tuple[str, ...]
    torch_width: int = 0  # of the rows, if that runs torch's fused kernel

    @property
    def description(self) -> str:
        return ("layer_norm" if self.center else "rms_norm") + (", 1 + weight" if self.weight_offset else "")

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | str:
        if is_compiling():
            return COMPILED
        if len(args) + len(kwargs) != 1:
            return OTHER_ARGUMENTS
        x: Any = args[0] if args else kwargs.get(self.input_name)
        if self.torch_width and is_small(x, module._parameters.get(self.weight or ""), self.torch_width):
            return "the call is small, so torch's kernel is faster"
        vectors = self.vectors(module)
        if isinstance(vectors, str):
            return vectors
        weight, bias = vectors
        if x is None or type(x) not in PLAIN_TYPES or x.is_nested:
            return NOT_PLAIN
        shape = self.shape or x.shape[-1:]
        if not shape or x.shape[-len(shape) :] != shape:
            return OTHER_SHAPES

        kind = (
            x.device,
            autocast_dtype(x),
            x.dtype,
            None if weight is None else weight.dtype,
            None if bias is None else bias.dtype,
        )
        manner = self.manners.get(kind) or self.manner(module, kind)
        if type(manner) is str:
            return manner
        if x.is_contiguous():
            return self._launch(x, shape, weight, bias, manner)
        order = sorted(range(x.dim()), key=x.stride, reverse=True)
        is_innermost = order[-len(shape) :] == list(range(x.dim() - len(shape), x.dim()))
        if not is_innermost and (manner.keeps_strides or (manner.keeps_channels_last and x.dim() > 3)):
            return OTHER_ORDER
        if not manner.keeps_strides:
            return self._launch(x, shape, weight, bias, manner)
        return self._launch(x.permute(order), shape, weight, bias, manner).movedim(list(range(x.dim())), order)

    def vectors(self, module: nn.Module) -> tuple[Any, Any] | str:
        """The weight and the bias, or why the recipe does not hold for the module as it is now."""
        if not self.settings.items() <= module.__dict__.items():
            return CHANGED
        # Attribute look-up on a module costs as much as the rest of a call's checks.
        parameters = module._parameters
        weight: Any = self.weight and parameters.get(self.weight)
        if weight is None and self.weight:
            weight = getattr(module, self.weight)
        bias: Any = self.bias and parameters.get(self.bias)
        if bias is None and self.bias:
            bias = getattr(module, self.bias)
        if type(weight) not in PLAIN_TYPES or type(bias) not in PLAIN_TYPES:
            return NOT_PLAIN
        for name in self.empty_parameters:
            if parameters.get(name) is not None:
                return CHANGED
        return weight, bias

    def vectors_by_name(self, twin: nn.Module) -> list[Any]:
        return [None if name is None else getattr(twin, name) for name in (self.weight, self.bias)]

    def define(self, twin: nn.Module, inputs: Inputs) -> Tensor:
        """The result by the reference, in the dtype of the input."""
        x = inputs[self.input_name]
        weight, bias = self.vectors_by_name(twin)
        manner = Manner(x.dtype, torch.finfo(torch.float32).eps if self.eps is None else self.eps, False, False)
        return by_reference(self._launch, x, self.shape or x.shape[-1:], weight, bias, manner)

    def _launch(self, x: Tensor, shape: Any, weight: Tensor | None, bias: Tensor | None, manner: Manner) -> Tensor:
        out_dtype, eps, _, _ = manner
        if self.center:
            return layer_norm(x, shape, weight, bias, eps, weight_offset=self.weight_offset, out_dtype=out_dtype)
        return rms_norm(x, shape, weight, eps, weight_offset=self.weight_offset, out_dtype=out_dtype)

    def observe(self, module: nn.Module, kind: Kind) -> Manner | str:
        device, _, dtype, *weight_dtypes = kind
        if not are_wide_floats([dtype, *weight_dtypes]):
            return OTHER_DTYPES
        probe, shape = Probe(device), self.shape or _FREE_WIDTHS[:1]
        twin = probe.stand_in(module, None)
        x = probe.rows((4, 6), shape, (-4, 0.5) if dtype == torch.float16 else (-7, 3)).to(dtype).transpose(0, 1)
        image = probe.rows((2, 2, 2)[: max(4 - len(shape), 1)], shape).to(dtype)
        image = image.movedim(1, -1).contiguous().movedim(-1, 1)
        try:
            y, y_image = (call_for_tensor(twin, {self.input_name: each}) for each in (x, image))
        except Unfit as unfit:
            return str(unfit)
        limit = rounding_limit([x, y, *twin.parameters()])
        by_dtype = (torch.finfo(dtype).eps, torch.finfo(torch.float32).eps)
        for eps in by_dtype if self.eps is None else (self.eps,):
            if error(y, dataclasses.replace(self, eps=eps).define(twin, {self.input_name: x.double()})) <= limit:
                return Manner(y.dtype, eps, not y.is_contiguous(), not y_image.is_contiguous())
        return OTHER_RESULT


def are_wide_floats(dtypes: Iterable[torch.dtype | None]) -> bool:
    return all(each is None or (each.is_floating_point and each.itemsize > 1) for each in dtypes)


def rounding_limit(tensors: Iterable[Tensor]) -> float:
    return max(TOLERANCE, *(2 * torch.finfo(tensor.dtype).eps for tensor in tensors))


def _is_expected(module: nn.Module) -> bool:
    has_epsilon = not module._modules and any(re.search("(^|_)eps", name) for name in state.settings(module))
    return has_epsilon or re.search("Norm(?![a-z])", type(module).__name__) is not None


def _is_shaped_like(module: nn.Module) -> bool:
    held = state.tensors(module).values()
    return not module._modules and len(held) in (1, 2) and all(tensor.dim() == 1 for tensor in held)


def checked_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Raises `Unfit` unless they can be a weight and a bias."""
    require_dense_tensors(module)
    held = state.tensors(module)
    if len(held) > 2 or len({tensor.shape for tensor in held.values()}) > 1:
        raise Unfit(f"it holds more than a weight and a bias: {', '.join(held)}")
    if any(tensor.dim() == 0 or not _could_be_width(tensor.numel()) for tensor in held.values()):
        raise Unfit("its weight is a scalar, empty, or too large to probe")
    return held


def recognise_norm(module: nn.Module, probe: Probe) -> NormRecipe:
    if module._modules:
        raise Unfit("it has submodules, which are judged on their own")
    arguments = list(inspect.signature(type(module).forward).parameters)[1:]
    if len(arguments) != 1:
        raise Unfit(f"its forward takes ({', '.join(arguments)}), not one input")
    checked_tensors(module)
    twin = probe.stand_in(module)
    for shape in _shapes(twin):
        try:
            return _recognise_over(shape, twin, probe, arguments[0])
        except Unfit as unfit:
            last = unfit
    raise last


def _recognise_over(shape: tuple[int, ...] | None, twin: nn.Module, probe: Probe, input_name: str) -> NormRecipe:
    row_shapes = [shape] if shape else [(width,) for width in _FREE_WIDTHS]
    x = probe.rows(_LEADING_SHAPES[1], row_shapes[0])
    with torch.no_grad():
        y, wide = call_for_tensor(twin.eval(), {input_name: x}), {input_name: x.double()}
        fitting = (each for each in guesses(twin, shape, input_name) if error(y, each.define(twin, wide)) <= TOLERANCE)
        recipe = next(fitting, None)
    if recipe is None:
        raise Unfit("it computes neither LayerNorm nor RMSNorm over the trailing dimensions")
    for leading, row_shape in itertools.product(_LEADING_SHAPES, row_shapes):
        probe.compare(twin, {input_name: probe.rows(leading, row_shape).requires_grad_()}, recipe.define, TOLERANCE)
    with torch.no_grad(), _Watcher() as watcher:
        call_for_tensor(twin, {input_name: x})
    width = math.prod(row_shapes[-1]) if watcher.saw_kernel else 0
    return dataclasses.replace(recipe, torch_width=width)


class _Watcher(TorchFunctionMode):
    saw_kernel = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.saw_kernel |= func in (F.layer_norm, torch.layer_norm)
        self.saw_kernel |= HAS_RMS_KERNEL and func in (F.rms_norm, torch.rms_norm)
        return func(*args, **(kwargs or {}))


def _shapes(twin: nn.Module) -> list[tuple[int, ...] | None]:
    if held := state.tensors(twin):
        return [tuple(next(iter(held.values())).shape)]
    stated = [value if isinstance(value, tuple) else (value,) for value in state.settings(twin).values()]
    return [None, *(tuple(sizes) for sizes in stated if sizes and all(_could_be_width(size) for size in sizes))]


def _could_be_width(value: Any) -> bool:
    return type(value) is int and 0 < value <= 1 << 20


def guesses(twin: nn.Module, shape: tuple[int, ...] | None, input_name: str) -> Iterator[NormRecipe]:
    settings = state.settings(twin)
    stated = [
        value
        for name, value in settings.items()
        if (type(value) in (int, float) and 0 <= value < 1) or (value is None and "eps" in name)
    ]
    names = [*state.tensors(twin), None, None][:2]
    for eps, center, (weight, bias), offset in itertools.product(
        [*stated, *_USUAL_EPSILONS], (True, False), itertools.permutations(names), (0.0, 1.0)
    ):
        if (center or bias is None) and (weight is not None or not offset):
            eps = None if eps is None else float(eps)
            yield NormRecipe(
                center, shape, weight, bias, offset, eps, input_name, settings, state.empty_parameters(twin)
            )


RECOGNISER = Recogniser(_is_shaped_like, _is_expected, recognise_norm)
