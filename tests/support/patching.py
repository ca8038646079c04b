"""Compares a patched model with its unpatched copy."""

import contextlib
import copy
import importlib
import os
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

import trinorm
from trinorm.patch.summary import FELL_BACK, FINDINGS
from trinorm.runtime.attempt import attempt
from trinorm.runtime.plan.launch import recording


def randomized(module):
    """Output projections start at zero, where any kernel would pass."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.normal_(std=parameter.shape[-1] ** -0.5 if parameter.dim() > 1 else 1.0)
    return module


def with_patched_copy(model, **options):
    patched = copy.deepcopy(model)
    return patched, trinorm.patch(patched, **options)


@contextlib.contextmanager
def kernels(*operations):
    """Run the block on the portable kernels, and require that those of exactly these operations run."""
    with mock.patch.dict(os.environ, TRINORM_BACKEND="triton"), recording() as records:
        yield
    places = {tuple(launch.kernel.fn.__module__.split(".")[1:3]) for launch, _ in records}
    names = {"triangle_multiply": "triangle", "attention": "triangle_attention"}
    assert {names.get(name, name) for folder, name in places if folder == "ops"} == set(operations)


call, norm, switch = (importlib.import_module(f"trinorm.patch.{name}") for name in ("call", "layers.norm", "switch"))
_NAMES = {"layer_norm": "norm", "rms_norm": "norm", "triangle_multiply": "triangle"}


@contextlib.contextmanager
def ours(*operations):
    """Require that switched modules call exactly these operations. Yields the calls."""
    calls, declined, run = [], set(), switch.run

    def spy(operation, *args, **keywords):
        y, why_not = attempt(operation, *args, **keywords)
        if y is not None:
            calls.append((_NAMES.get(operation.__name__, operation.__name__), keywords))
        return y, why_not

    def noting(*args):
        result = run(*args)
        declined.add(getattr(result, "reason", None))
        return result

    with (
        mock.patch.object(call, "attempt", spy),
        mock.patch.object(norm, "attempt", spy),
        mock.patch.object(switch, "run", noting),
    ):
        yield calls
    assert {operation for operation, _ in calls} == set(operations), declined


def served(report):
    """Like `report.fused`, but with the calls that took the reference because a test asked for it."""
    counts = {
        name: sum(n for (outcome, _), n in calls.items() if outcome not in (FELL_BACK, *FINDINGS))
        for name, calls in report._calls.items()
    }
    return {name: count for name, count in counts.items() if count}


def output_and_gradients(model, x, *args, **kwargs):
    x = x.detach().requires_grad_()
    y = model(x, *args, **kwargs)
    y = y[-1] if isinstance(y, tuple) else y
    upstream = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    wanted = {"x": x} | {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    gradients = torch.autograd.grad(y, list(wanted.values()), upstream, allow_unused=True)
    return {"output": y} | {name: grad for name, grad in zip(wanted, gradients, strict=True) if grad is not None}


def assert_same(actual, expected, tolerance=2e-5):
    """Tensors, or dictionaries of them, agree in dtype and in relative L2 error."""
    if isinstance(expected, torch.Tensor):
        actual, expected = {"output": actual}, {"output": expected}
    assert actual.keys() == expected.keys()
    # Some gradients, such as that of a bias before a softmax, are nothing but rounding.
    floor = 0.02 * max(tensor.double().norm() for tensor in expected.values())
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        error = (actual[name].double() - tensor.double()).norm() / max(tensor.double().norm(), floor)
        assert error <= tolerance, f"{name} is off by {error:.1e}"


class Update(nn.Module):
    """A triangle update that no published model spells this way. Subclasses turn it into look-alikes."""

    def __init__(self, width=16, hidden=8, *, incoming=False, gate_first=False):
        super().__init__()
        self.incoming, self.gate_first = incoming, gate_first
        self.last = nn.Linear(hidden, width)
        self.second_norm = nn.LayerNorm(hidden)
        self.gates = nn.Linear(width, 2 * hidden)
        self.valve = nn.Linear(width, hidden if gate_first else width, bias=False)
        self.b = nn.Linear(width, hidden)
        self.a = nn.Linear(width, hidden, bias=False)
        self.first_norm = nn.LayerNorm(width)

    def product(self, a, b):
        return torch.einsum("...kih,...kjh->...ijh" if self.incoming else "...ikh,...jkh->...ijh", a, b)

    def masked(self, side, mask):
        return side if mask is None else side * mask[..., None]

    def forward(self, pair, mask=None, scale=None):
        z = self.first_norm(pair)
        b_gate, a_gate = F.sigmoid(self.gates(z)).chunk(2, -1)
        u = self.second_norm(self.product(self.masked(a_gate * self.a(z), mask), self.masked(b_gate * self.b(z), mask)))
        valve = self.valve(z).sigmoid()
        y = self.last(valve * u) if self.gate_first else valve * self.last(u)
        return y if scale is None else y * scale


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(16)
        self.gate, self.up, self.down = (nn.Linear(*sizes, bias=False) for sizes in ((16, 32), (16, 32), (32, 16)))

    def activate(self, gate):
        return F.silu(gate)

    def forward(self, x):
        z = self.norm(x)
        return self.down(self.activate(self.gate(z)) * self.up(z))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.update = Update()
        self.norm = nn.LayerNorm(16)

    def forward(self, pair, mask=None):
        return self.norm(pair + self.update(pair, mask))
