"""One rank's part of the update, on plain tensors: its steps, with the exchanges between them."""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from trinorm.ops.triangle_multiply import plan
from trinorm.ops.triangle_multiply.backward import plan as backward_plan
from trinorm.ops.triangle_multiply.backward.sums import Sums
from trinorm.ops.triangle_multiply.sharded import kernel_steps, torch_steps
from trinorm.ops.triangle_multiply.sharded.exchange import Exchange, Ranks
from trinorm.ops.triangle_multiply.spec import Options
from trinorm.ops.triangle_multiply.stages import batched
from trinorm.ops.triangle_multiply.weights import NAMES, FlatWeights
from trinorm.runtime.backend import Offer, Route, requested_backend
from trinorm.runtime.device import device_facts
from trinorm.runtime.plans import PlanCache
from trinorm.runtime.tracing import are_plain_types

_routes: PlanCache[Route] = PlanCache()


class Share:
    """`x` is this rank's rows, `[..., rows, N, C]`, and `mask` the same rows of the mask. There may be none."""

    def __init__(self, ranks: Ranks, x: Tensor, mask: Tensor | None, weights: FlatWeights, options: Options) -> None:
        self._ranks, self._given, self._weights, self._options = ranks, x, weights, options
        self._x, self._mask = batched(x, mask)
        self._spec = spec = plan.describe(x, weights, options)
        batch, _, length, _ = self._x.shape
        self._scale = spec.product_scale(length)
        self._has_rows = x.numel() > 0
        self.exchange = Exchange(ranks, length, spec.hidden * batch, spec.dtype, x.device)

    def forward(self, inplace: bool = False, kept: list[Tensor] | None = None) -> Tensor:
        """This rank's rows of the result. What `backward` needs is left in `kept`."""
        x, step = self._x, self._steps(plan, "ForwardSteps")
        gates = self._new_planes(self._spec.gate_width) if self._spec.stores_gate else None
        t = self._product(step, gates, kept)
        y = x if inplace else torch.empty(x.shape, dtype=self._options.out_dtype, device=x.device)
        if self._has_rows:
            step("finish", x, t, gates, self._weights, y, self._scale)
        y = y.view(self._given.shape)
        if inplace and y.untyped_storage() is not self._given.untyped_storage():
            return self._given.copy_(y)  # `batched` had to copy, and the copy was overwritten
        return y

    def backward(self, dy: Tensor, kept: list[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
        """Where wanted, the gradient of these rows, and then each weight's over all ranks.

        `kept` is emptied, so that each tensor can be freed after its last use. If it is empty, they are made again.
        """
        x, weights, hidden, summing = self._x, self._weights, self._spec.hidden, any(wanted[1:])
        step = self._steps(backward_plan, "BackwardSteps")
        if not kept:
            self._product(self._steps(plan, "ForwardSteps"), None, kept)
        a, b, t = kept
        kept.clear()
        dy, dt = dy.reshape(x.shape), self._new_planes(hidden)
        dz, sums = step("finish", x, t, dy, weights, dt, self._scale, summing) if self._has_rows else (None, {})
        del t
        da, db = dt, self._new_planes(hidden)
        self.exchange.run(functools.partial(self._contract_backward, step, a, b), [dt], [da, db])
        del a, b
        if self._has_rows:
            residual = dy if self._spec.add_input else None
            dx, more = step("project", x, self._mask, da, db, dz, residual, weights, summing)
            sums |= more
        else:
            dx = x.new_empty(x.shape)
        return [dx.view(self._given.shape) if wanted[0] else None, *self._weight_gradients(sums, wanted[1:])]

    def _product(self, step: Callable[..., Any], gates: Tensor | None, kept: list[Tensor] | None) -> Tensor:
        """This rank's rows of `t`."""
        hidden, exchange = self._spec.hidden, self.exchange
        if self._options.low_memory:
            # At the cost of reading x twice, b can be freed while t lives on in a's place.
            a, b = self._project(step, "left", hidden, gates), self._project(step, "right", hidden, None)
        else:
            a, b = self._project(step, "both", 2 * hidden, gates).chunk(2)
        t = a if kept is None or self._options.low_memory else self._new_planes(hidden)
        # The backward pass multiplies the same whole matrices, so they are kept, and not their rows.
        whole = [] if kept is None else [exchange.new_matrices(exchange.own_count) for _ in range(2)]

        def contract(_: slice, a: Tensor, b: Tensor, t: Tensor) -> None:
            step("contract", a, b, t, self._options.incoming, self._scale)

        exchange.run(contract, [a, b], [t], whole)
        if kept is not None:
            kept.extend([*whole, t])
        return t

    def _project(self, step: Callable[..., Any], side: str, channels: int, gates: Tensor | None) -> Tensor:
        planes = self._new_planes(channels)
        if self._has_rows:
            step("project", self._x, self._mask, self._weights, planes, gates, side)
        return planes

    def _contract_backward(
        self, step: Callable[..., Any], a: Tensor, b: Tensor, own: slice, dt: Tensor, da: Tensor, db: Tensor
    ) -> None:
        step("contract", dt, b[own], da, "left", self._options.incoming)
        step("contract", dt, a[own], db, "right", self._options.incoming)

    def _weight_gradients(self, sums: Sums, wanted: Sequence[bool]) -> list[Tensor | None]:
        named: Any = {name: w for name, w, want in zip(NAMES, self._weights, wanted, strict=True) if want}
        if not named:
            return [None] * len(NAMES)
        sizes = [weight.numel() for weight in named.values()]
        total = self._x.new_zeros(sum(sizes), dtype=torch.promote_types(self._spec.dtype, torch.float32))
        parts = {name: part.view(named[name].shape) for name, part in zip(named, total.split(sizes), strict=True)}
        if sums:
            torch._foreach_copy_(list(parts.values()), [sums[name] for name in parts])
        self._ranks.add_up(total)
        return backward_plan.weight_gradients(parts, self._weights, wanted)

    def _new_planes(self, channels: int) -> Tensor:
        shape = (channels, *self._x.shape[:2], self.exchange.columns)
        return torch.empty(shape, dtype=self._spec.dtype, device=self._x.device)

    def _steps(self, unsharded: ModuleType, kind: str) -> Callable[..., Any]:
        """`step(name, *arguments)`, on the back end that would serve `unsharded`'s pass over the same values.

        A back end that fails hands over a single step, because a rank cannot repeat a collective on its own.
        """
        x, spec = self._x, self._spec

        def by_torch() -> Callable[..., Any]:
            return functools.partial(_call, getattr(torch_steps, kind)(spec))

        def by_kernels(backend: str) -> Callable[..., Any]:
            return functools.partial(_call, getattr(kernel_steps, kind)(backend, spec, device_facts(x.device)))

        if not are_plain_types(map(type, (x, self._mask, *self._weights))):
            return by_torch()
        key = (kind, spec, x.dtype, x.device, plan.is_aligned(x), requested_backend())
        found = _routes.get(key)
        if found is None:
            obstacles = unsharded.route(x, spec).passed_over
            offers: dict[str, Offer] = {"torch": by_torch}
            for backend in ("hopper", "triton"):
                offers[backend] = obstacles.get(backend) or functools.partial(by_kernels, backend)
            found = _routes.keep(key, Route("the sharded triangle_multiply", device_facts(x.device), offers))
        return found


def _call(steps: object, name: str, *arguments: Any) -> Any:
    return getattr(steps, name)(*arguments)
