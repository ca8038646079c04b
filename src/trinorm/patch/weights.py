"""Where a module keeps the weights that go to an operation."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from trinorm.nn.children import with_adapters
from trinorm.patch.call import NOT_PLAIN, Declined
from trinorm.runtime.torch.tracing import PLAIN_TYPES


class Source(NamedTuple):
    """A part's weight and bias. Where there are several roles, each has an equal block of their rows."""

    path: str
    weight: str | None
    bias: str | None
    roles: tuple[str, ...]

    def under(self, parent: str) -> "Source":
        return self._replace(path=f"{parent}.{self.path}")


# In groups, one for each operation that a recipe calls. A lone group is named "".
Sources = Mapping[str, tuple[Source, ...]]


def gather(
    parts: Mapping[str, Any], adapters: Mapping[str, Any], sources: Sources
) -> tuple[dict[str, dict[str, Tensor]], list[Any]] | Declined:
    """The weights and biases by group and role, adapters included, and the dtypes that they are stored in.

    `parts` has each part's `__dict__`: attribute look-up on a module is slow, and a block would make sixty.
    """
    groups: dict[str, dict[str, Tensor]] = {}
    dtypes = []
    for group, members in sources.items():
        weights = groups[group] = {}
        for path, weight_name, bias_name, roles in members:
            held = parts[path]
            parameters = held["_parameters"]
            weight = bias = None
            if weight_name:
                weight = parameters.get(weight_name)
                if weight is None:
                    weight = held.get(weight_name, held["_buffers"].get(weight_name))
                if weight is None or type(weight) not in PLAIN_TYPES:
                    return NOT_PLAIN
                dtypes.append(weight.dtype)
            if bias_name:
                bias = parameters.get(bias_name)
                if bias is None:
                    bias = held.get(bias_name, held["_buffers"].get(bias_name))
                if bias is None or type(bias) not in PLAIN_TYPES:
                    return NOT_PLAIN
                dtypes.append(bias.dtype)
            if adapters and weight is not None and path in adapters:
                adapted = with_adapters(adapters[path], weight, bias)
                if isinstance(adapted, str):
                    return Declined(f"its child {path} {adapted}", needs_children=True)
                weight, bias = adapted
            if len(roles) > 1:
                _deal(weights, roles, "_weight", weight)
                _deal(weights, roles, "_bias", bias)
            else:
                if weight is not None:
                    weights[roles[0] + "_weight"] = weight
                if bias is not None:
                    weights[roles[0] + "_bias"] = bias
    return groups, dtypes


def _deal(weights: dict[str, Tensor], roles: tuple[str, ...], suffix: str, joined: Tensor | None) -> None:
    if joined is not None:
        for role, rows in zip(roles, joined.chunk(len(roles)), strict=True):
            weights[role + suffix] = rows
