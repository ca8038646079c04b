"""The calls that a tool's prediction makes, as a file: a line of JSON for each, in the order of their first use.

They are recorded at sizes that are primes which no width has as a factor. So each size and stride tells how it grows,
and one recording gives the calls of any input. tests/launcher/record_calls.py writes the files.
"""

import dataclasses
import json
import pkgutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from trinorm.runtime.plan.record import Call, Shape


class Sizes(NamedTuple):
    tokens: int
    atoms: int
    windows: int  # of 32 atoms
    sequences: int

    @classmethod
    def of(cls, tokens: int, atoms: int, sequences: int) -> "Sizes":
        return cls(tokens, atoms, -(-atoms // 32), sequences)


RECORDED = Sizes.of(43, 347, 13)


def file_of(tool: str) -> Path:
    return Path(__file__).with_name(f"{tool}.jsonl")


def as_line(call: Call) -> str:
    given = {
        name: tensor if tensor is None else [tensor.dtype, tensor.shape, tensor.stride(), _misalignment(tensor)]
        for name, tensor in call.given.items()
    }
    fields = {field.name: getattr(call, field.name) for field in dataclasses.fields(call) if field.name != "reference"}
    options = [f"{type(call.options).__module__}:{type(call.options).__name__}", call.options._asdict()]
    fields |= {"given": given, "options": options}
    return json.dumps(fields, default=lambda dtype: {"dtype": str(dtype)[6:]}, separators=(",", ":"))


def read(lines: str, sizes: Sizes, overrides: Mapping[str, Any]) -> Iterator[Call]:
    """On the meta device, for planning alone. Options that have a field in `overrides` take its value."""

    def grown(numbers: list[int]) -> list[int]:
        return [_grown(number, sizes) for number in numbers]

    def tensor(dtype: torch.dtype, shape: list[int], strides: list[int], offset: int) -> torch.Tensor:
        return torch.empty(1 << 48, dtype=dtype, device="meta").as_strided(grown(shape), grown(strides), offset)

    for line in lines.splitlines():
        fields = json.loads(line, object_hook=lambda it: getattr(torch, it["dtype"]) if list(it) == ["dtype"] else it)
        kind, values = fields["options"]
        fields["options"] = pkgutil.resolve_name(kind)(**{name: overrides.get(name, values[name]) for name in values})
        fields["given"] = {name: each and tensor(*each) for name, each in fields["given"].items()}
        fields["results"] = {
            name: Shape(grown(each[0]), each[1]) if isinstance(each, list) else each
            for name, each in fields["results"].items()
        }
        yield Call(reference=None, **fields)  # type: ignore[arg-type]


def _misalignment(tensor: torch.Tensor) -> int:
    return tensor.data_ptr() % 16 // tensor.itemsize


def _grown(number: int, sizes: Sizes) -> int:
    factor = 1
    for prime, size in zip(RECORDED, sizes, strict=True):
        while number and number % prime == 0:
            number, factor = number // prime, factor * size
    return number * factor
