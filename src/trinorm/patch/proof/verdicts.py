"""What proofs have found, in this process and on disk. A file that is stale, damaged or unwritable costs time only."""

import contextlib
import functools
import hashlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import torch

from trinorm.tuning.settings import read_settings

_known: dict[tuple[Path | None, str], Any] = {}


def key_of(*facts: Any) -> str:
    return _digest(repr((_own_code(), torch.__version__, facts)))


def recall(key: str) -> Any:
    """None if nothing is known."""
    settings = read_settings()
    folder = settings.folder_if_any
    if (folder, key) not in _known and folder and not settings.ignore_tables:
        with contextlib.suppress(OSError, ValueError):
            check, _, text = (folder / "verdicts" / key).read_text().partition("\n")
            if check == _digest(key + text):
                _known[folder, key] = json.loads(text)
    return _known.get((folder, key))


def remember(key: str, value: Any) -> Any:
    """Returns the value as a later process will read it."""
    folder, text = read_settings().folder_if_any, json.dumps(value)
    _known[folder, key] = json.loads(text)
    if folder:
        with contextlib.suppress(OSError):
            (folder / "verdicts").mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=folder / "verdicts", delete=False) as file:
                file.write(f"{_digest(key + text)}\n{text}")
            os.replace(file.name, folder / "verdicts" / key)
    return _known[folder, key]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@functools.cache
def _own_code() -> str:
    package = Path(__file__).parents[2]
    files = sorted([*package.glob("patch/**/*.py"), *package.glob("ops/*/reference.py")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
