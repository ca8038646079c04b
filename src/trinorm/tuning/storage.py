"""A folder of tables that many processes share. Writers take turns; readers need no lock."""

import contextlib
import errno
import os
import re
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from filelock import FileLock

from trinorm.tuning.settings import warn_once
from trinorm.tuning.table import FILE_NAME, LARGEST_FILE, Gpu, Table, TableError, format_table, read_table

SHIPPED_FOLDER = Path(__file__).parent / "tables"
_LOCK_NAME = "trinorm.lock"
_LOCK_SECONDS = 30
_UNFINISHED_NAME = re.compile(rf"{FILE_NAME.pattern}\.[0-9a-f]{{32}}\.tmp")


def read_folder(folder: Path | None, arch: str | None = None) -> dict[Path, Table]:
    """The folder's tables, or those of one architecture. A file that cannot be used is named in a warning."""
    tables = {}
    try:
        paths = _files(folder, FILE_NAME) if folder else []
    except PermissionError as error:
        warn_once(f"trinorm cannot read the tuning tables in {folder}: {error.strerror}")
        return {}
    for path in paths:
        if arch is None or path.name.startswith(f"{arch}-"):
            try:
                tables[path] = read_table(path)
            except TableError as error:
                warn_of_unusable(error)
    return tables


def warn_of_unusable(error: TableError) -> None:
    warn_once(f"{error}. trinorm ignores this file, and saves no tuning results in it.")


def check_writable(folder: Path, gpu: Gpu) -> None:
    """Raise now what `merge` would raise after minutes of tuning."""
    with _locked(folder):
        _existing_table(folder / gpu.file_name)
        probe = _unfinished((folder / gpu.file_name).resolve())
        probe.touch()
        probe.unlink()


def merge(folder: Path, tables: Sequence[Table]) -> None:
    """Add the tables' entries to the folder's. If any file in the way is unusable, nothing is written."""
    with _locked(folder):
        merged: dict[Path, Table] = {}
        for table in tables:
            path = folder / table.gpu.file_name
            older = merged.get(path) or _existing_table(path)
            merged[path] = older.updated_by(table) if older else table
        texts = {path: format_table(table) for path, table in merged.items()}
        for path, text in texts.items():
            if len(text) > LARGEST_FILE:
                raise TableError(f"{path} would grow beyond {LARGEST_FILE // 1_000_000} MB")
        for path, text in texts.items():
            # A table may be a link to a shared one, which a rename over the link would cut off.
            _replace(path.resolve(), text)


def clear(folder: Path) -> list[Path]:
    """Remove the tables and what killed writers left. The lock stays: another process may be waiting on it."""
    if not _files(folder, FILE_NAME) and not _files(folder, _UNFINISHED_NAME):
        return []
    with _locked(folder):
        paths = _files(folder, FILE_NAME) + _files(folder, _UNFINISHED_NAME)
        for path in paths:
            path.unlink()
    return paths


def _files(folder: Path, name: re.Pattern[str]) -> list[Path]:
    if not os.path.isdir(folder):
        return []
    return sorted(path for path in folder.iterdir() if name.fullmatch(path.name) and path.is_file())


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / _LOCK_NAME, timeout=_LOCK_SECONDS).acquire()
    except NotImplementedError as error:
        advice = "Set TRINORM_CACHE_DIR to a folder on another"
        raise OSError(errno.ENOSYS, f"this file system has no flock. {advice}", str(folder)) from error
    with held:
        yield


def _existing_table(path: Path) -> Table | None:
    return read_table(path) if path.exists() else None


def _unfinished(path: Path) -> Path:
    return path.with_name(f"{path.name}.{uuid.uuid4().hex}.tmp")


def _replace(path: Path, text: str) -> None:
    unfinished = _unfinished(path)
    try:
        with unfinished.open("x", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        os.replace(unfinished, path)
    finally:
        unfinished.unlink(missing_ok=True)
