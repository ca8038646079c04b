"""Runs a module's own forward on stand-in weights, and compares it with a definition."""

import contextlib
import copy
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trinorm.patch import state
from trinorm.runtime.torch.tracing import PLAIN_TYPES

# A forward's arguments by name. The first is passed by position.
Inputs = Mapping[str, Any]
Definition = Callable[[nn.Module, Inputs], Any]


class Unfit(Exception):
    """The reason why a module is left alone."""


class _Results(NamedTuple):
    outputs: list[Tensor | None]
    gradients: list[Tensor | None]
    random_state: Tensor


class Probe:
    """Random tensors and stand-in modules on one device, drawn without the global random state."""

    def __init__(self, device: torch.device, verdict: Callable[[nn.Module], Any] = lambda module: None) -> None:
        self.device = device
        self.verdict = verdict  # another module's recipe, if it has one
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

    def switches(self, *shape: int, square: bool = False) -> Tensor:
        """Zeros and ones, with a one in each row, and if `square`, in each column."""
        mask = (self.normal(*shape) > -0.3).float()
        (mask.diagonal(0, -2, -1) if square else mask[..., 0]).fill_(1)
        return mask

    def stand_in(self, module: nn.Module, dtype: torch.dtype | None = torch.float32) -> nn.Module:
        """A twin with random tensors, and no switch, hook or adapter. With `dtype=None`, each tensor keeps its own."""
        twin = object.__new__(state.own_class(module))
        nn.Module.__init__(twin)
        twin.training = module.training
        for name, value in state.attributes(module).items():
            vars(twin)[name] = copy.copy(value) if isinstance(value, list | dict | set) else value
        twin._parameters.update(module._parameters)
        twin._buffers.update(module._buffers)
        for name, tensor in state.tensors(module).items():
            with own_code("a stand-in"):
                values = self.normal(*tensor.shape) / (tensor.shape[-1] ** 0.5 if tensor.dim() == 2 else 1)
                values = values.to(dtype if dtype and tensor.is_floating_point() else tensor.dtype)
            if name in module._parameters:
                twin._parameters[name] = nn.Parameter(values, requires_grad=values.is_floating_point())
            else:
                (twin._buffers if name in module._buffers else vars(twin))[name] = values
        twin._modules.update(module._modules)
        twin._modules.update({name: self.stand_in(child, dtype) for name, child in state.children(module).items()})
        return twin

    def compare(
        self, twin: nn.Module, inputs: Inputs, definition: Definition, tolerance: float, *, calls_children: bool = False
    ) -> None:
        """Require the definition's outputs, gradients and random draws of the twin, in training and in evaluation.

        Every parameter's gradient is compared, and that of each input that requires one. A definition is evaluated in
        float64, unless it `calls_children`: it then rounds as the twin does, and depends on the mode.
        """
        for training in (True, False):
            for part in twin.modules():
                part.training = training
            if calls_children:
                exact = self._results(definition, twin, inputs)
                rounded = self._results(definition, twin, self._nudged(inputs))
            elif training:
                exact = self._results(definition, _widened(twin), inputs, torch.float64)
                rounded = self._results(definition, twin, inputs)
            before = _fingerprint(twin)
            actual = self._results(call, twin, inputs)
            if _fingerprint(twin) != before:
                raise Unfit("its forward changes the module's state")
            if not torch.equal(actual.random_state, exact.random_state):
                raise Unfit(f"its forward draws {'other ' * calls_children}random numbers")
            for what, own, wide, narrow in (
                ("output differs", actual.outputs, exact.outputs, rounded.outputs),
                ("gradients differ", actual.gradients, exact.gradients, rounded.gradients),
            ):
                # Measuring the rounding allows for TF32, and for gradients that cancel.
                limits = [max(tolerance, 8 * error(*pair)) for pair in zip(narrow, wide, strict=True)]
                if not agree(own, wide, limits, error):
                    raise Unfit(f"its {what} from trinorm's in {'training' if training else 'evaluation'}")

    @contextlib.contextmanager
    def seeded(self) -> Iterator[None]:
        """The same global random numbers each time, and afterwards the caller's again."""
        on_gpu = self.device.type == "cuda"
        with torch.random.fork_rng([self.device] if on_gpu else []):
            torch.default_generator.manual_seed(0)
            if on_gpu:
                torch.cuda.default_generators[self.device.index].manual_seed(0)
            yield

    def random_state(self) -> Tensor:
        on_gpu = [torch.cuda.get_rng_state(self.device)] if self.device.type == "cuda" else []
        return torch.cat([torch.get_rng_state(), *on_gpu])

    def _nudged(self, inputs: Inputs) -> Inputs:
        """Changed in the last bits, which makes every later product round otherwise."""
        return {
            name: value * (1 + 1e-6 * self.normal(*value.shape)) if getattr(value, "requires_grad", False) else value
            for name, value in inputs.items()
        }

    def _results(
        self, function: Definition, module: nn.Module, inputs: Inputs, dtype: torch.dtype = torch.float32
    ) -> _Results:
        inputs = {
            name: value.detach().to(dtype, copy=True).requires_grad_(value.requires_grad)
            if isinstance(value, Tensor)
            else value
            for name, value in inputs.items()
        }
        leaves = [value for value in inputs.values() if isinstance(value, Tensor) and value.requires_grad]
        with self.seeded():
            outputs = as_list(function(module, inputs))
            random_state = self.random_state()
        draws = Probe(self.device)
        with own_code("the probe's backward pass"):
            loss = sum((y * draws.normal(*y.shape)).sum() for y in outputs if y is not None)
            parameters = [each for _, each in sorted(module.named_parameters()) if each.requires_grad]
            gradients = torch.autograd.grad(loss, [*leaves, *parameters], materialize_grads=True)  # type: ignore[arg-type]
        # As one row, because some, such as that of a bias before a softmax, are nothing but rounding.
        joined = [torch.cat([each.flatten() for each in gradients[len(leaves) :]])] if parameters else []
        return _Results(outputs, [*gradients[: len(leaves)], *joined], random_state)


class _Opaque(Tensor):
    """The operations answer a subclass that they do not know with their reference."""


def by_reference(operation: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Call one of the public functions so that it compiles and launches nothing."""
    return operation(x.as_subclass(_Opaque), *args, **kwargs).as_subclass(Tensor)


def call(twin: nn.Module, inputs: Inputs) -> Any:
    first, *others = inputs
    shape = next(tuple(value.shape) for value in inputs.values() if isinstance(value, Tensor))
    with own_code(f"a probe of shape {shape}"):
        return twin.forward(inputs[first], **{name: inputs[name] for name in others})


def call_for_tensor(twin: nn.Module, inputs: Inputs) -> Tensor:
    """The inputs stay as they are."""
    y = call(twin, copies(inputs))
    if not isinstance(y, Tensor):
        raise Unfit("it does not return one tensor")
    return y


def copies(inputs: Inputs) -> dict[str, Any]:
    return {name: value.clone() if isinstance(value, Tensor) else value for name, value in inputs.items()}


def as_list(result: Any) -> list[Any]:
    outputs = list(result) if isinstance(result, tuple) else [result]
    if not all(each is None or isinstance(each, Tensor) for each in outputs):
        raise Unfit("it returns something other than tensors")
    return outputs


@contextlib.contextmanager
def own_code(what: str) -> Iterator[None]:
    """Code that was written for other inputs may raise anything."""
    try:
        yield
    except Unfit:
        raise
    except Exception as error:
        message = textwrap.shorten(f"{type(error).__name__}: {error}", 100)
        raise Unfit(f"it fails on {what}: {message}") from error


def error(actual: Tensor | None, exact: Tensor | None) -> float:
    """The largest relative error of a row, since a probe's rows differ in scale."""
    if actual is None or exact is None or actual.shape != exact.shape:
        return 0.0 if actual is exact else float("inf")
    difference, size = (actual.detach().double() - exact.detach()).norm(dim=-1), exact.detach().double().norm(dim=-1)
    return float((difference / size.clamp_min(1e-30)).max())


def overall_error(actual: Tensor | None, exact: Tensor | None) -> float:
    if actual is None or exact is None or actual.shape != exact.shape:
        return error(actual, exact)
    return error(actual.flatten(), exact.flatten())


def agree(actual: Any, exact: Any, limits: Sequence[float], measure: Callable[[Any, Any], float]) -> bool:
    return len(actual) == len(exact) and all(
        measure(*pair) <= limit for *pair, limit in zip(actual, exact, limits, strict=True)
    )


def require_dense_tensors(module: nn.Module, owner: str = "its") -> None:
    for name, tensor in state.tensors(module).items():
        # FSDP2 holds DTensors between calls, and plain tensors during them.
        if type(tensor) not in PLAIN_TYPES and type(tensor).__name__ != "DTensor":
            raise Unfit(f"{owner} {name} is a {type(tensor).__name__}, not a plain tensor")


def _widened(twin: nn.Module) -> nn.Module:
    """The twin's tensors in float64, under the same names."""
    wide = nn.Module()
    for name, tensor in state.tensors(twin).items():
        values = tensor.detach().double()
        setattr(wide, name, nn.Parameter(values, tensor.requires_grad) if name in twin._parameters else values)
    for name, child in state.children(twin).items():
        wide.add_module(name, _widened(child))
    return wide


def _fingerprint(twin: nn.Module) -> list[Any]:
    return [
        (name, id(value), len(value) if isinstance(value, list | dict | set) else getattr(value, "_version", None))
        for part in twin.modules()
        for name, value in {**state.attributes(part), **state.tensors(part)}.items()
    ]
