"""The options of `trinorm run`, which reach each process as JSON. They are keyword arguments of `patch`."""

from typing import TypedDict


class RunOptions(TypedDict):
    precision: str | None
    memory: str | None
    verify: bool
