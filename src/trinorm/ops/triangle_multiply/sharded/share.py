"""One rank's part of the update, on plain tensors: its steps, with the exchanges between them."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trinorm.ops.sharding.ranks import Ranks
from trinorm.ops.triangle_multiply.options import Options
from trinorm.ops.triangle_multiply.planes import WIDEST_RECOMPUTED_GATE, backward_factors, forward_factors
from trinorm.ops.triangle_multiply.sharded import torch_steps
from trinorm.ops.triangle_multiply.sharded.exchange import Exchange
from trinorm.ops.triangle_multiply.sharded.torch_steps import Step
from trinorm.runtime.device import device_facts
from trinorm.runtime.operation import Operation
from trinorm.runtime.plan import passes
from trinorm.runtime.plan.record import Call, Shape, Tensors
from trinorm.runtime.plan.route import Route, by_reference, route
from trinorm.runtime.torch.tracing import are_plain_types
from trinorm.runtime.verify.random_pass import RandomPass

_PLANNERS = "trinorm.ops.triangle_multiply.sharded.kernel_steps"


class Share:
    """`inputs` has this rank's rows of x, `[..., rows, N, C]`, and of what goes with it. There may be none."""

    def __init__(self, operation: Operation, ranks: Ranks, inputs: Tensors, options: Options) -> None:
        self._operation, self._ranks, self._inputs, self._options = operation, ranks, inputs, options
        self._x = x = inputs["x"]
        self._hidden, self._batch, self._has_rows = len(inputs["left_weight"]), math.prod(x.shape[:-3]), x.numel() > 0
        self.exchange = Exchange(ranks, self._hidden * self._batch, options.dtype, x.device)
        self._factor = options.product_scale(x.shape[-2])

    def forward(self, inplace: bool = False, kept: list[Tensor] | None = None) -> Tensor:
        """This rank's rows of the result. What `backward` needs is left in `kept`."""
        x, options = self._x, self._options
        stores_gate = x.shape[-1] > WIDEST_RECOMPUTED_GATE
        gates = self._new_planes(len(self._inputs["out_gate_weight"])) if stores_gate else None
        t = self._product(gates, kept)
        if not self._has_rows:
            return x if inplace else x.new_empty(x.shape, dtype=options.out_dtype)
        y = "x" if inplace else Shape(x.shape, options.out_dtype)
        return self._run("finish", {**self._inputs, "t": t, "gates": gates}, {"y": y})["y"]  # type: ignore[no-any-return]

    def backward(self, dy: Tensor, kept: list[Tensor], wanted: Sequence[str]) -> Tensors:
        """The gradient of these rows, and each wanted weight's over all ranks.

        `kept` is emptied, so that each tensor can be freed after its last use. If it is empty, they are made again.
        """
        x, inputs, dtype = self._x, {**self._inputs, "grad_y": dy}, self._options.dtype
        if not kept:
            self._product(None, kept)
        a, b, t = kept
        kept.clear()
        # The ranks' sums are added before they are rounded to the weights' dtype.
        wide = torch.promote_types(dtype, torch.float32)
        shapes = {name: Shape(inputs[name].shape, wide) for name in wanted if name != "x"}
        last = {name: shape for name, shape in shapes.items() if "out" in name.split("_")}
        da, made = self._new_planes(self._hidden), {"x": x}
        if self._has_rows:
            results = {"dt": "dt", "dz": Shape(x.shape, dtype), **last}
            made |= self._run("finish_backward", {**inputs, "t": t, "dt": da}, results)
        del t
        db = self._new_planes(self._hidden)
        self.exchange.run(functools.partial(self._multiply_backward, a, b), [da], [da, db])
        del a, b
        if self._has_rows:
            results = {"x": Shape(x.shape, x.dtype), **{name: shapes[name] for name in shapes if name not in last}}
            made |= self._run("project_backward", {**inputs, "da": da, "db": db, "dz": made.pop("dz")}, results)
        return {"x": made["x"] if self._has_rows else x.new_empty(x.shape), **self._over_all_ranks(made, shapes, wide)}

    def _product(self, gates: Tensor | None, kept: list[Tensor] | None) -> Tensor:
        """This rank's rows of `t`."""
        hidden, exchange, options = self._hidden, self.exchange, self._options
        if options.low_memory:
            # At the cost of reading x twice, b can be freed while t lives on in a's place.
            a, b = self._project("left", hidden, gates), self._project("right", hidden, None)
        else:
            a, b = self._project("both", 2 * hidden, gates).chunk(2)
        t = a if kept is None or options.low_memory else self._new_planes(hidden)
        # The backward pass multiplies the same whole matrices, so they are kept, and not their rows.
        whole = [] if kept is None else [exchange.new_matrices(exchange.own_count) for _ in range(2)]

        def multiply(_: slice, a: Tensor, b: Tensor, t: Tensor) -> None:
            self._multiply(*forward_factors(a, b, options.incoming), t, self._factor)

        exchange.run(multiply, [a, b], [t], whole)
        if kept is not None:
            kept.extend([*whole, t])
        return t

    def _project(self, side: str, channels: int, gates: Tensor | None) -> Tensor:
        planes = self._new_planes(channels)
        if self._has_rows:
            results = {"planes": "planes", "gates": None if gates is None else "gates"}
            self._run("project", {**self._inputs, "planes": planes, "gates": gates}, results, side=side)
        return planes

    def _multiply(self, left: Tensor, right: Tensor, out: Tensor, factor: float = 1.0) -> None:
        self._run("multiply", {"left": left, "right": right, "out": out}, {"out": "out"}, factor=factor)

    def _multiply_backward(self, a: Tensor, b: Tensor, own: slice, dt: Tensor, da: Tensor, db: Tensor) -> None:
        self._multiply(*backward_factors(dt, b[own], "left", self._options.incoming), da)
        self._multiply(*backward_factors(dt, a[own], "right", self._options.incoming), db)

    def _over_all_ranks(self, sums: Tensors, shapes: Mapping[str, Shape], dtype: torch.dtype) -> Tensors:
        if not shapes:
            return {}
        sizes = [math.prod(shape.sizes) for shape in shapes.values()]
        own = [sums[name].flatten() for name in shapes if self._has_rows]
        self._ranks.add_up(total := torch.cat(own) if own else self._x.new_zeros(sum(sizes), dtype=dtype))
        parts = zip(shapes.items(), total.split(sizes), strict=True)
        return {name: part.view(shape.sizes).to(self._inputs[name].dtype, copy=True) for (name, shape), part in parts}

    def _new_planes(self, channels: int) -> Tensor:
        shape = (channels, self._batch, self._x.shape[-3], self.exchange.columns)
        return torch.empty(shape, dtype=self._options.dtype, device=self._x.device)

    def _run(self, name: str, given: Tensors, results: Mapping[str, Any], **settings: Any) -> dict[str, Any]:
        """Each step finds its own back end, because a rank cannot repeat a collective on its own."""
        step, tensors = Step(self._options, **{"factor": self._factor, **settings}), list(given.values())
        call = Call(
            "the sharded triangle_multiply", f"{_PLANNERS}:{name}", getattr(torch_steps, name), given, results, step
        )

        def similar() -> list[RandomPass]:
            cases = self._operation.cases.like(self._inputs, self._options)
            return [RandomPass(self._operation, case, name.endswith("backward")) for case in cases]

        def plan() -> Route:
            return route(call, device_facts(self._x.device), similar)

        if are_plain_types(map(type, tensors)):
            made = passes.run_cached((name, step, *results.items()), tensors, plan)
        else:
            made = by_reference(call)(tensors)
        return dict(zip(results, made, strict=True))
