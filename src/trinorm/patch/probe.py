"""Runs a module's own forward on stand-in weights, and compares it with a definition."""

import contextlib
import copy
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from trinorm.patch import state
from trinorm.patch.switch import own_class
from trinorm.runtime.tracing import PLAIN_TYPES

Found = TypeVar("Found")
Results = Sequence[Tensor | None]


class Unfit(Exception):
    """The reason why a module is left alone."""


class Probe:
    """Random tensors and stand-in modules on one device, drawn without the global random state."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu").to(self.device)

    def rows(self, leading: Sequence[int], shape: Sequence[int], powers: tuple[float, float] = (-7, 3)) -> Tensor:
        """Off-centre rows with scales between these powers of ten, so that some have a variance near any epsilon."""
        count = torch.Size(leading).numel()
        rows = self.normal(count, torch.Size(shape).numel()) + 0.5
        rows[-1, 0] = 30  # an outlier, to show clipping
        scales = torch.logspace(*powers, count, dtype=torch.float32, device=self.device)
        return (rows * scales[:, None]).view(*leading, *shape)

    def stand_in(self, module: nn.Module, dtype: torch.dtype | None = torch.float32) -> nn.Module:
        """An unswitched twin with random tensors and no hooks. With `dtype=None`, each tensor keeps its own."""
        twin = object.__new__(own_class(module))
        nn.Module.__init__(twin)
        twin.training = module.training
        for name, value in state.attributes(module).items():
            if name != "forward":
                vars(twin)[name] = copy.copy(value) if isinstance(value, list | dict | set) else value
        twin._parameters.update(module._parameters)
        twin._buffers.update(module._buffers)
        for name, tensor in state.tensors(module).items():
            values = self.normal(*tensor.shape) / (tensor.shape[-1] ** 0.5 if tensor.dim() == 2 else 1)
            values = values.to(dtype if dtype and tensor.is_floating_point() else tensor.dtype)
            if name in module._parameters:
                twin._parameters[name] = nn.Parameter(values, requires_grad=values.is_floating_point())
            else:
                (twin._buffers if name in module._buffers else vars(twin))[name] = values
        for name, child in module._modules.items():
            twin._modules[name] = None if child is None else self.stand_in(child, dtype)
        return twin

    def compare(
        self,
        twin: nn.Module,
        x: Tensor,
        others: Sequence[Tensor | None],
        definition: Callable[[Tensor, nn.Module], Tensor],
        tolerance: float,
    ) -> None:
        """Require the twin's output and gradients to be the definition's, in training and in evaluation."""
        upstream = self.normal(*x.shape)

        def results(function: Callable[[Tensor, nn.Module], Tensor], module: nn.Module, x: Tensor) -> Results:
            x = x.detach().requires_grad_()
            y = function(x, module)
            with _own_code("the probe's backward pass"):
                return y, *torch.autograd.grad(y, [x, *module.parameters()], upstream.to(y.dtype), allow_unused=True)

        exact = results(definition, _widened(twin), x.double())
        # Measuring the rounding allows for TF32, and for gradients that cancel.
        limits = [max(tolerance, 8 * error(*pair)) for pair in zip(results(definition, twin, x), exact, strict=True)]
        for training in (True, False):
            for part in twin.modules():
                part.training = training
            before, random_state = _fingerprint(twin), self._random_state()
            actual = results(lambda x, module: call(module, x, *others), twin, x)
            if _fingerprint(twin) != before:
                raise Unfit("its forward changes the module's state")
            if not torch.equal(self._random_state(), random_state):
                raise Unfit("its forward draws random numbers")
            wrong = [not error(*pair) <= limit for *pair, limit in zip(actual, exact, limits, strict=True)]
            if any(wrong):
                what = "output differs" if wrong[0] else "gradients differ"
                raise Unfit(f"its {what} from trinorm's in {'training' if training else 'evaluation'}")

    def _random_state(self) -> Tensor:
        on_gpu = [torch.cuda.get_rng_state(self.device)] if self.device.type == "cuda" else []
        return torch.cat([torch.get_rng_state(), *on_gpu])


def call(twin: nn.Module, x: Tensor, *others: Any, **flags: Any) -> Tensor:
    with _own_code(f"a probe of shape {tuple(x.shape)}"):
        y = twin.forward(x, *others, **flags)
    if not isinstance(y, Tensor) or y.shape != x.shape:
        raise Unfit("it does not return one tensor of its input's shape")
    return y


@contextlib.contextmanager
def _own_code(what: str) -> Iterator[None]:
    """Code that was written for other inputs may raise anything."""
    try:
        yield
    except Exception as error:
        message = textwrap.shorten(f"{type(error).__name__}: {error}", 100)
        raise Unfit(f"it fails on {what}: {message}") from error


def error(actual: Tensor | None, exact: Tensor | None) -> float:
    """The largest relative error of a row, since a probe's rows differ in scale. None is a gradient not taken."""
    if actual is None or exact is None:
        return 0.0 if actual is exact else float("inf")
    return float(((actual.detach() - exact.detach()).norm(dim=-1) / exact.detach().norm(dim=-1).clamp_min(1e-30)).max())


def require_dense_tensors(module: nn.Module, owner: str = "its") -> None:
    for name, tensor in state.tensors(module).items():
        # FSDP2 holds DTensors between calls, and plain tensors during them.
        if type(tensor) not in PLAIN_TYPES and type(tensor).__name__ != "DTensor":
            raise Unfit(f"{owner} {name} is a {type(tensor).__name__}, not a plain tensor")


def examine(module: nn.Module, recognise: Callable[[nn.Module, Probe], Found]) -> Found:
    """Run `recognise` where the module's forward works, whatever modes the caller is in, and leave no trace."""
    device = next((tensor.device for tensor in module.parameters() if tensor.is_cuda), torch.device("cpu"))
    try:
        return _examine_on(device, module, recognise)
    except Unfit as unfit:
        # Protenix's LayerNorm runs only on a GPU, and its model may not have moved there yet.
        if device.type == "cuda" or "cuda" not in str(unfit.__cause__).lower() or not torch.cuda.is_available():
            raise
    return _examine_on(torch.device("cuda", torch.cuda.current_device()), module, recognise)


def _examine_on(device: torch.device, module: nn.Module, recognise: Callable[[nn.Module, Probe], Found]) -> Found:
    with (
        _disable_current_modes(),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        device,
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        return recognise(module, Probe(device))


def _widened(twin: nn.Module) -> nn.Module:
    """The twin's tensors in float64, under the same names."""
    wide = nn.Module()
    for name, tensor in state.tensors(twin).items():
        values = tensor.detach().double()
        setattr(wide, name, nn.Parameter(values) if name in twin._parameters else values)
    for name, child in twin.named_children():
        wide.add_module(name, _widened(child))
    return wide


def _fingerprint(twin: nn.Module) -> list[Any]:
    return [
        (name, id(value), len(value) if isinstance(value, list | dict | set) else getattr(value, "_version", None))
        for part in twin.modules()
        for name, value in {**state.attributes(part), **state.tensors(part)}.items()
    ]
