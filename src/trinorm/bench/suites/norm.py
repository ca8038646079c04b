"""The norms in bf16, forward and backward, as a share of a copy that moves the same bytes."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

import trinorm
from trinorm.bench.case import Call, Case, Contest, Draw, Scale, Stage, Suite, compiled, relative_error
from trinorm.bench.report import Row

NORMS = ("LayerNorm", "RMSNorm")
_EPS = 1e-5
_SHAPES = (
    (1048576, 128),
    (131072, 768),
    (65536, 2048),
    (32768, 4096),
    (32768, 5120),
    (16384, 8192),
    (16384, 16384),
    (4096, 65536),
)
_ADD_SHAPES = ((32768, 4096), (131072, 768))
_LAYOUTS = ("bdn->bnd", "bnd->bdn", "dbn->bnd", "bnd->dbn")
_GATED = ((1048576, 128, "last"), (32768, 4096, "last"), (32768, 4096, "first"))
_ODD_WIDTHS = (50, 72, 1001, 4099)
_INVARIANT = "trinorm invariant"
# The float64 result is made in pieces of about this many elements.
_PIECE = 1 << 24


@dataclass(frozen=True)
class Norm:
    """One norm of `rows × width`. With a layout, the rows are two batches."""

    kind: str
    rows: int
    width: int
    adds: bool = False
    layout: str | None = None
    gate: str = ""  # "first" or "last"

    def passes(self, *, plotted: bool = False, alone: bool = False) -> Iterator[Case]:
        """The forward pass, which saves what the backward needs, and the backward. `alone` leaves the peers out."""
        size = f"{'add ' * self.adds}{self.layout or self.kind} {self.rows} × {self.width}"
        size += f", gate {self.gate}," if self.gate else ""
        moved = (4, 4) if self.adds else (3, 5) if self.gate else (2, 3)
        for name, tensors in zip(("forward", "backward"), moved, strict=True):
            build = partial(self._contest, backward=name == "backward", alone=alone)
            point = (f"{self.kind} {name}", self.width) if plotted else None
            yield Case(f"{size} {name}", build, [Stage(2 * tensors * self.rows * self.width)], point=point)

    def eager_call(self) -> Case:
        build = partial(self._contest, gradients=False)
        return Case(f"{self.kind} {self.rows} × {self.width} without gradients", build, clocks=("wall",))

    def _contest(
        self, device: torch.device, *, gradients: bool = True, backward: bool = False, alone: bool = False
    ) -> Contest:
        draw = partial(Draw(device).normal, dtype=torch.bfloat16)
        source, target = (self.layout or "nd->nd").split("->")
        sizes = {"b": 2, "n": self.rows // 2 if self.layout else self.rows, "d": self.width}
        inputs = {"x": draw(*map(sizes.__getitem__, source)), "weight": draw(self.width)}
        if self.kind == "LayerNorm":
            inputs["bias"] = draw(self.width)
        if self.adds:
            inputs["residual"] = draw(self.rows, self.width)
        if self.gate:
            inputs["gate"] = draw(self.rows, self.width)
        upstream = [draw(*map(sizes.__getitem__, target)) for _ in range((1 + self.adds) * backward)]
        for tensor in inputs.values():
            tensor.requires_grad_(gradients)

        def contender(name: str) -> Call:
            forward = self._forward(name, **inputs)
            if not backward:
                return forward
            return partial(torch.autograd.grad, forward(), list(inputs.values()), upstream, retain_graph=True)

        exact = (self._exact_with_gate if self.gate else self._exact)(inputs, upstream)

        def errors(results: Any) -> dict[str, float]:
            results = [results] if isinstance(results, Tensor) else results
            axis = (source if backward else target).index("d")
            return {
                name: relative_error(result if result.dim() == 1 else _ends(result.movedim(axis, -1)), exact[name])
                for name, result in zip(exact, results, strict=True)
            }

        names = ["trinorm"] if alone else ["trinorm", "eager", "torch.compile", *self._libraries()]
        names += [_INVARIANT] * (gradients and not (alone or backward))
        return Contest({name: partial(contender, name) for name in names}, errors, tolerance=2e-2)

    def _libraries(self) -> list[str]:
        """The peers that have this operation as one kernel."""
        if self.layout:
            return ["cuEquivariance"]
        if self.kind == "RMSNorm":
            return ["FLA" if self.gate else "Liger"]
        return [] if self.adds else ["Liger", "cuEquivariance"]

    def _forward(
        self, name: str, x: Tensor, weight: Tensor, bias: Any = None, residual: Any = None, gate: Any = None
    ) -> Call:
        if name == _INVARIANT:
            return mock.patch.dict(os.environ, TRINORM_BATCH_INVARIANT="1")(
                self._forward("trinorm", x, weight, bias, residual, gate)
            )
        if self.gate:
            return self._forward_with_gate(name, x, weight, gate)
        affine = (weight, _EPS) if bias is None else (weight, bias, _EPS)
        function = "rms_norm" if bias is None else "layer_norm"
        if name == "cuEquivariance":
            from cuequivariance_ops_torch.fused_layer_norm_torch import layer_norm_transpose

            return partial(layer_norm_transpose, x, *affine, layout=self.layout or "nd->nd")
        if name == "Liger":
            from liger_kernel.transformers import functional as liger

            if bias is not None:
                return partial(liger.liger_layer_norm, x, *affine)
            # Its default is to overwrite the upstream gradient, which the next timed call needs.
            if self.adds:
                return partial(liger.liger_fused_add_rms_norm, x, residual, *affine, in_place=False)
            return partial(liger.liger_rms_norm, x, *affine, in_place=False)
        if name == "trinorm":
            if self.layout:
                return partial(trinorm.layer_norm_transpose, x, *affine, layout=self.layout)
            if self.adds:
                return partial(getattr(trinorm, f"add_{function}"), x, residual, (self.width,), *affine)
            return partial(getattr(trinorm, function), x, (self.width,), *affine)

        plain = partial(getattr(F, function), x, (self.width,), *affine)
        if self.adds or self.layout:
            plain = partial(_unfused, getattr(F, function), x, residual, affine, self.layout)
        if name == "eager":
            return plain
        return partial(_compiled(_unfused), getattr(F, function), x, residual, affine, self.layout)

    def _forward_with_gate(self, name: str, x: Tensor, weight: Tensor, gate: Tensor) -> Call:
        first = self.gate == "first"
        if name == "trinorm":
            return partial(trinorm.rms_norm, x, (self.width,), weight, _EPS, gate=gate, gate_first=first)
        if name == "FLA":
            from fla.modules.norm import fused_norm_gate, layernorm_gated

            if first:
                return partial(layernorm_gated.rmsnorm_fn, x, weight, None, gate, _EPS, norm_before_gate=False)
            return partial(fused_norm_gate.rms_norm_gated, x, gate, weight, None, eps=_EPS)
        return partial(_gated if name == "eager" else _compiled(_gated), x, weight, gate, first)

    def _exact_with_gate(self, inputs: dict[str, Tensor], upstream: Sequence[Tensor]) -> dict[str, Tensor]:
        weight = inputs["weight"].detach().double().requires_grad_()

        def exact(x: Tensor, gate: Tensor, *dy: Tensor) -> Sequence[Tensor]:
            x, gate = (each.detach().double().requires_grad_() for each in (x, gate))
            y = _gated(x, weight, gate, self.gate == "first")
            return torch.autograd.grad(y, (x, weight, gate), dy[0].double()) if dy else [y.detach()]

        rows = (inputs["x"], inputs["gate"], *upstream)
        ends = exact(*map(_ends, rows))
        if not upstream:
            return {"y": ends[0]}
        pieces = zip(*(tensor.split(max(_PIECE // self.width, 1)) for tensor in rows), strict=True)
        return {"dx": ends[0], "dweight": torch.stack([exact(*piece)[1] for piece in pieces]).sum(0), "dgate": ends[2]}

    def _exact(self, inputs: dict[str, Tensor], upstream: Sequence[Tensor]) -> dict[str, Tensor]:
        """In float64: the first and last rows of each large result, and the whole of the others."""
        source, target = (side.index("d") for side in (self.layout or "nd->nd").split("->"))
        total = (inputs["x"] + inputs["residual"] if self.adds else inputs["x"]).detach().movedim(source, -1)
        affine = {name: inputs[name].detach().double() for name in ("weight", "bias") if name in inputs}
        norm = partial(F.layer_norm if "bias" in affine else F.rms_norm, normalized_shape=(self.width,), eps=_EPS)
        ends = _ends(total).double().requires_grad_()
        y = norm(ends, **affine)
        if not upstream:
            return {"y": y.detach()} | ({"sum": ends.detach()} if self.adds else {})

        dy = upstream[0].movedim(target, -1)
        [dx] = torch.autograd.grad(y, ends, _ends(dy).double())
        dx = dx + _ends(upstream[1]) if self.adds else dx
        exact = {"x": dx, "residual": dx} | {name: torch.zeros_like(affine["weight"]) for name in ("weight", "bias")}
        pieces = (tensor.reshape(-1, self.width).split(max(_PIECE // self.width, 1)) for tensor in (total, dy))
        for rows, gradient in zip(*pieces, strict=True):
            exact["weight"] += (norm(rows.double()) * gradient).sum(0)
            exact["bias"] += gradient.sum(0, dtype=torch.float64)
        return {f"d{name}": exact[name] for name in inputs}


def _unfused(norm: Callable[..., Tensor], x: Tensor, residual: Any, affine: Sequence[Any], layout: str | None) -> Any:
    if layout:
        source, target = (side.index("d") for side in layout.split("->"))
        return norm(x.movedim(source, -1), affine[0].shape, *affine).movedim(-1, target).contiguous()
    if residual is None:
        return norm(x, affine[0].shape, *affine)
    total = x + residual
    return norm(total, affine[0].shape, *affine), total


def _gated(x: Tensor, weight: Tensor, gate: Tensor, first: bool) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    rows, opening = x.to(wide), F.silu(gate.to(wide))
    y = F.rms_norm(rows * opening if first else rows, weight.shape, weight.to(wide), _EPS)
    return (y if first else y * opening).to(x.dtype)


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    from torch._functorch import config

    # With donated buffers, a compiled backward can run only once.
    config.donated_buffer = False
    return compiled(function)


def _ends(rows: Tensor) -> Tensor:
    return torch.cat([rows[..., :8, :], rows[..., -8:, :]], -2)


def _cases(scale: Scale) -> Iterator[Case]:
    shapes, add_shapes, layouts, pair_shape = {
        "full": (_SHAPES, _ADD_SHAPES, _LAYOUTS, (1048576, 128)),
        "quick": (((131072, 768), (32768, 4096)), (), _LAYOUTS[:1], (1048576, 128)),
        "tiny": (((4, 32),), ((4, 32),), _LAYOUTS[:1], (8, 32)),
    }[scale]
    for rows, width, gate in {"full": _GATED, "quick": _GATED[1:2], "tiny": [(4, 32, "first")]}[scale]:
        yield from Norm("RMSNorm", rows, width, gate=gate).passes()
    for width in _ODD_WIDTHS if scale == "full" else ():
        yield from Norm("LayerNorm", (1 << 27) // width, width).passes(alone=True)
    for kind in NORMS:
        for shape in shapes:
            yield from Norm(kind, *shape).passes(plotted=True)
        for shape in add_shapes:
            yield from Norm(kind, *shape, adds=True).passes()
    for layout in layouts:
        yield from Norm("LayerNorm", *pair_shape, layout=layout).passes()
    if scale != "tiny":
        yield from (Norm(kind, 8, 4096).eager_call() for kind in NORMS)


def _summary(rows: Sequence[Row]) -> Iterator[str]:
    """The closest race on the GPU, and the price of batch invariance."""
    races = [
        (cell.gpu_us / ours, cell.contender, row.case)
        for row in rows
        for cell in row.cells
        if (ours := row.cell("trinorm").gpu_us) and cell.gpu_us and not cell.is_ours
    ]
    if races:
        ratio, peer, case = min(races)
        yield f"At its best, a peer takes {ratio:.3f}× trinorm's time ({peer} at {case})."
    costs = [
        (row.limit_us / ours - row.limit_us / invariant, row.case)
        for row in rows
        if row.limit_us and (ours := row.cell("trinorm").gpu_us) and (invariant := row.cell(_INVARIANT).gpu_us)
    ]
    if costs:
        cost, case = max(costs)
        yield f"The batch-invariant mode costs at most {100 * cost:.1f} points of a copy's speed ({case})."


SUITE = Suite(
    "LayerNorm and RMSNorm in bf16", _cases, _summary, axis="width", plots=("bandwidth",), precompile_bytes=6 << 30
)
