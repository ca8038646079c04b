"""A run's results, and their JSON form. Times are in microseconds, and memory in bytes."""

import contextlib
import dataclasses
import json
import platform
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib import metadata
from typing import Literal

import torch

from trinorm import __version__

_PACKAGES = ("torch", "triton", "cuequivariance-torch", "liger-kernel", "fla-core", "boltz", "transformers")


@dataclass
class Cell:
    """One contender in one case."""

    contender: str
    status: Literal["ok", "wrong", "failed", "missing", "out of memory"] = "ok"
    note: str = ""
    # None stands for an error that is not finite, which JSON cannot hold.
    errors: dict[str, float | None] = field(default_factory=dict)
    gpu_us: float | None = None
    wall_us: float | None = None
    parts_us: dict[str, float] = field(default_factory=dict)
    # The wall time of the set-up and the first call, which compiles.
    first_us: float | None = None
    # The most that a call allocates above its inputs, its result included.
    peak_bytes: int | None = None
    # What a call leaves allocated for its backward pass, its result excluded.
    kept_bytes: int | None = None

    @property
    def is_ours(self) -> bool:
        return self.contender.startswith("trinorm")

    @property
    def time(self) -> float | None:
        return self.gpu_us or self.wall_us

    @contextlib.contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            self.status = "out of memory"
        except ModuleNotFoundError as error:
            self.status, self.note = "missing", str(error)
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            self.status, self.note = "failed", f"{type(error).__name__}: {first_line}"


@dataclass
class Row:
    """One case."""

    case: str
    cells: list[Cell] = field(default_factory=list)
    limit_us: float | None = None
    moved_bytes: int = 0
    point: tuple[str, int] | None = None
    pair_tensor: int | None = None

    def cell(self, contender: str) -> Cell:
        """This contender's figures, which are all empty unless it ran and was right."""
        return next(
            (cell for cell in self.cells if (cell.contender, cell.status) == (contender, "ok")), Cell(contender)
        )


@dataclass
class Report:
    suite: str
    device: str
    versions: dict[str, str]
    rows: list[Row] = field(default_factory=list)

    @classmethod
    def begin(cls, suite: str, device: torch.device) -> "Report":
        versions = {"python": platform.python_version(), "trinorm": __version__}
        for package in _PACKAGES:
            with contextlib.suppress(metadata.PackageNotFoundError):
                versions[package] = metadata.version(package)
        return cls(suite, torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU", versions)

    @classmethod
    def from_json(cls, text: str) -> "Report":
        report = json.loads(text)
        rows = [
            Row(**row | {"cells": [Cell(**cell) for cell in row["cells"]], "point": tuple(row["point"] or ()) or None})
            for row in report["rows"]
        ]
        return cls(**report | {"rows": rows})

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=1, ensure_ascii=False, allow_nan=False) + "\n"

    @property
    def faults(self) -> list[str]:
        """Where trinorm itself was wrong or raised."""
        return [
            f"{row.case}: {cell.contender} {cell.status}: {cell.note}"
            for row in self.rows
            for cell in row.cells
            if cell.is_ours and cell.status in ("wrong", "failed", "missing")
        ]
