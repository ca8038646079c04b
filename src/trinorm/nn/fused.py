"""What the modules that consist of norms and linear maps share."""

import contextlib
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from trinorm.nn.children import has_global_hooks, is_intercepted, unadapted, with_adapters
from trinorm.nn.norm import LayerNorm
from trinorm.runtime.torch.tracing import PLAIN_TYPES

# The standard deviation of a unit normal distribution that is cut off at ±2.
_TRUNCATED_STD = 0.87962566103423978
_HALVES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


class FusedModule(nn.Module):
    """Runs one operation on its children's weights, and calls the children instead once anybody relies on that.

    A subclass names its children, defines `_fused` and `_unfused`, and has its `forward` call `_run`.
    """

    _norms: ClassVar[tuple[str, ...]]
    _linears: ClassVar[tuple[str, ...]]  # one that the module lacks is None
    _options: ClassVar[tuple[str, ...]]  # the attributes that print, and that `patch` may set
    eps: float
    precision: str | None
    # The operation, from a dictionary with NAME_weight and NAME_bias for each child, and then the inputs.
    _fused: Callable[..., Tensor]
    # The same formula from the inputs, with a call to each child.
    _unfused: Callable[..., Tensor]

    def _run(self, x: Tensor, *others: Any) -> Tensor:
        weights = self._weights(getattr(x, "device", None))
        if weights is not None:
            return self._fused(weights, x, *others)
        device = "cuda" if x.is_cuda else "cpu"
        autocasts = torch.is_autocast_enabled(device) and x.dtype != torch.float64
        dtype = torch.get_autocast_dtype(device) if autocasts else x.dtype
        # As in the kernels, the input or `precision` sets the arithmetic, whatever dtype the weights have.
        products = _HALVES.get(self.precision or "", dtype)
        with torch.autocast(device, products) if products.itemsize == 2 else contextlib.nullcontext():
            return self._unfused(x, *others).to(dtype)

    def _weights(self, device: torch.device | None) -> dict[str, Any] | None:
        if has_global_hooks():
            return None
        weights: dict[str, Any] = {}
        for name in self._norms + self._linears:
            child = self._modules.get(name)
            if child is not None:
                pair = _norm_weights(child, self.eps) if name in self._norms else _linear_weights(child, device)
                if pair is None or is_intercepted(child, device) or not (is_dense(pair[0]) and is_dense(pair[1])):
                    return None
                weights[f"{name}_weight"], weights[f"{name}_bias"] = pair
        return weights

    def __setattr__(self, name: str, value: Any) -> None:
        # A norm with an epsilon of its own counts as replaced.
        for child in map(self._modules.get, self._norms) if name == "eps" else ():
            if isinstance(child, nn.LayerNorm):
                child.eps = value
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self._options)


def check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if not size >= 1:
            raise ValueError(f"{name} is {size!r}, expected at least 1")


@torch.no_grad()
def initialize(layer: nn.Linear, variance: float = 0.0, bias: float = 0.0) -> None:
    """AlphaFold's truncated normal weights, with this variance for each input's: 1 is LeCun's, and 2 is He's."""
    if variance:
        std = (variance / layer.in_features) ** 0.5 / _TRUNCATED_STD
        # Drawn in 16 bits, the tails would hold only a few distinct values.
        values = torch.empty_like(layer.weight, dtype=torch.float32)
        layer.weight.copy_(nn.init.trunc_normal_(values, std=std, a=-2 * std, b=2 * std))
    else:
        layer.weight.zero_()
    if layer.bias is not None:
        layer.bias.fill_(bias)


def is_dense(tensor: Any) -> bool:
    """False for a quantized weight, which only its own layer can apply."""
    return type(tensor) in PLAIN_TYPES or type(tensor).__name__ in ("DTensor", "FakeTensor", "FunctionalTensor")


def _norm_weights(child: Any, eps: float) -> tuple[Tensor, Tensor | None] | None:
    if type(child).forward is not nn.LayerNorm.forward and type(child) is not LayerNorm:
        return None
    weight = child.weight
    return (weight, child.bias) if child.eps == eps and weight is not None and weight.dim() == 1 else None


def _linear_weights(child: Any, device: torch.device | None) -> tuple[Tensor, Tensor | None] | None:
    base = unadapted(child)
    if type(base).forward is not nn.Linear.forward:
        return None
    if base is child:
        return child.weight, child.bias
    if is_intercepted(child, device) or is_intercepted(base, device) or not is_dense(base.weight):
        return None
    pair = with_adapters(child, base.weight, base.bias)
    return None if isinstance(pair, str) else pair
