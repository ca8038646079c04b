"""One GPU's tuning table, and its JSON form. docs/tuning.md describes the format."""

import dataclasses
import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.signals import raise_if_interruption

FORMAT = 1
LARGEST_FILE = 16_000_000
_ARCH = r"sm_[0-9]{2,3}|gfx[0-9a-f]{3,4}"
FILE_NAME = re.compile(rf"({_ARCH})-[a-z0-9-]*-[0-9]+sm\.json")

Fields = Mapping[str, int | bool | str]
EntryId = tuple[str, frozenset[tuple[str, int | bool | str]]]


class TableError(ValueError):
    """A file that cannot serve as a table. The message names the file and the cause."""


@dataclass(frozen=True)
class Gpu:
    name: str
    arch: str
    sm_count: int
    memory: int
    bandwidth: int

    @classmethod
    def of(cls, facts: DeviceFacts) -> "Gpu":
        return cls(facts.name, facts.arch, facts.sm_count, facts.memory, facts.bandwidth)

    @property
    def file_name(self) -> str:
        """What makes two cards the same GPU. Memory stays out: the driver's version changes it a little."""
        words = "-".join(re.findall("[a-z0-9]+", self.name.lower()))[:80]
        return f"{self.arch}-{words}-{self.sm_count}sm.json"


@dataclass(frozen=True)
class Entry:
    kernel: str
    key: Fields
    config: Fields
    # The measured time, and whatever a user added. Nothing reads them, and rewriting the table keeps them.
    notes: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Table:
    gpu: Gpu
    triton: str
    entries: Mapping[EntryId, Entry]
    notes: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, gpu: Gpu, triton: str, entries: Iterable[Entry]) -> "Table":
        return cls(gpu, triton, {entry_id(entry.kernel, entry.key): entry for entry in entries})

    def updated_by(self, newer: "Table") -> "Table":
        return Table(newer.gpu, newer.triton, {**self.entries, **newer.entries}, {**self.notes, **newer.notes})


def entry_id(kernel: str, key: Fields) -> EntryId:
    return kernel, frozenset(key.items())


def fields_of(key_or_config: Any) -> Fields:
    return {part.name: getattr(key_or_config, part.name) for part in dataclasses.fields(key_or_config)}


def format_table(table: Table) -> str:
    """JSON with one entry a line, in a fixed order, so that it is easy to search, edit and compare."""
    head = {"format": FORMAT, "gpu": fields_of(table.gpu), "triton": table.triton, **table.notes}
    lines: dict[str, list[str]] = {}
    for entry in sorted(table.entries.values(), key=_reading_order):
        text = json.dumps({"key": entry.key, "config": entry.config, **entry.notes})
        lines.setdefault(entry.kernel, []).append(f"   {text}")
    kernels = [f"  {json.dumps(kernel)}: [\n" + ",\n".join(rows) + "\n  ]" for kernel, rows in lines.items()]
    members = [f" {json.dumps(name)}: {json.dumps(value)}" for name, value in head.items()]
    return "{\n" + ",\n".join([*members, ' "kernels": {\n' + ",\n".join(kernels) + "\n }"]) + "\n}\n"


def format_export(tables: Iterable[Table]) -> str:
    body = ",\n".join(format_table(table).rstrip() for table in tables)
    return f'{{"format": {FORMAT}, "tables": [\n{body}\n]}}\n'


def read_table(path: Path) -> Table:
    return _read(path, may_be_export=False)[0]


def read_export(path: Path) -> list[Table]:
    """The tables of an exported file, or the one table of a file copied from a cache folder."""
    return _read(path, may_be_export=True)


def _reading_order(entry: Entry) -> tuple[Any, ...]:
    return entry.kernel, [(name, isinstance(value, str), value) for name, value in sorted(entry.key.items())]


def _read(path: Path, *, may_be_export: bool) -> list[Table]:
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise ValueError(f"it is larger than {LARGEST_FILE // 1_000_000} MB")
        with path.open("rb") as file:
            document = json.loads(file.read(LARGEST_FILE), object_pairs_hook=_without_repeats, parse_float=_number)
        _check_format(document)
        if may_be_export and "tables" in document:
            return [_parse_table(table) for table in _expect(document["tables"], list, "tables")]
        return [_parse_table(document)]
    except OSError as error:
        raise_if_interruption(error)
        raise TableError(f"{path} cannot be read: {error.strerror}") from error
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise TableError(f"{path} is not valid JSON: {error}") from error
    except ValueError as error:
        raise_if_interruption(error)
        raise TableError(f"{path} is not a usable tuning table: {error}") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"{name!r} appears twice in one object")
    return members


def _number(text: str) -> int | float:
    """JSON has one kind of number, so 4.0 is 4."""
    value = float(text)
    return int(value) if value.is_integer() else value


def _check_format(document: Any) -> None:
    version = _whole_number(_expect(document, dict, "the table").get("format"), "format", least=1)
    if version > FORMAT:
        raise ValueError(f"it has format {version}, and this trinorm reads format {FORMAT}: upgrade trinorm")


def _parse_table(document: Any) -> Table:
    _check_format(document)
    entries: dict[EntryId, Entry] = {}
    for kernel, items in _expect(document.get("kernels"), dict, "kernels").items():
        for index, item in enumerate(_expect(items, list, _text(kernel, "a kernel's name")), start=1):
            where = f"entry {index} of {kernel}"
            _expect(item, dict, where)
            key, config = (_parse_fields(item.get(part), f"the {part} in {where}") for part in ("key", "config"))
            entry = Entry(kernel, key, config, _other_members(item, "key", "config"))
            if entries.setdefault(entry_id(kernel, key), entry).config != config:
                raise ValueError(f"{where} repeats an earlier entry's key with another config")
    notes = _other_members(document, "format", "gpu", "triton", "kernels")
    return Table(_parse_gpu(document.get("gpu")), _text(document.get("triton"), "triton"), entries, notes)


def _parse_gpu(gpu: Any) -> Gpu:
    arch = _text(_expect(gpu, dict, "gpu").get("arch"), "gpu.arch")
    if not re.fullmatch(_ARCH, arch):
        raise _mismatch("gpu.arch", arch, "a name such as sm_90 or gfx942")
    sizes = (_whole_number(gpu.get(name), f"gpu.{name}", least=0) for name in ("sm_count", "memory", "bandwidth"))
    return Gpu(_text(gpu.get("name"), "gpu.name"), arch, *sizes)


def _parse_fields(fields: Any, where: str) -> Fields:
    for name, value in _expect(fields, dict, where).items():
        _text(name, f"a name of {where}")
        if not (isinstance(value, int) or (isinstance(value, str) and value.isprintable())):
            raise _mismatch(f"{name} of {where}", value, "a whole number, true, false or text")
    return dict(fields)


def _other_members(members: Mapping[str, Any], *known: str) -> dict[str, Any]:
    return {name: value for name, value in members.items() if name not in known}


def _expect(value: Any, kind: type, where: str) -> Any:
    if not isinstance(value, kind):
        raise _mismatch(where, value, "an object" if kind is dict else "a list")
    return value


def _text(value: Any, where: str) -> str:
    if not (isinstance(value, str) and value.isprintable()):
        raise _mismatch(where, value, "printable text")
    return value


def _whole_number(value: Any, where: str, *, least: int) -> int:
    if type(value) is not int or not least <= value < 2**63:
        raise _mismatch(where, value, f"a whole number from {least}")
    return value


def _mismatch(where: str, value: Any, expected: str) -> ValueError:
    return ValueError(f"{where} is {'missing' if value is None else json.dumps(value)[:60]}, expected {expected}")
