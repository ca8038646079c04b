"""`trinorm cache`: look at the stored tables, remove them, and carry them between machines."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, TypedDict

import typer

from trinorm.cli import common
from trinorm.cli.common import AsJson, CommandError, counted, plain_messages, print_json, spelled
from trinorm.ops.registry import OPERATIONS
from trinorm.runtime.device import DeviceFacts
from trinorm.tuning import storage
from trinorm.tuning.buckets import buckets_of, on_every_backend, usual_passes
from trinorm.tuning.lookup import Source, choose, fitting_config, read_sources
from trinorm.tuning.settings import NO_FOLDER, read_settings
from trinorm.tuning.table import Entry, Fields, Table, entry_id, fields_of, format_export, read_export
from trinorm.tuning.tunable import Tunable

app = typer.Typer(no_args_is_help=True, help="Show, remove, export and import tuning tables.")


class _Row(TypedDict):
    kernel: str
    key: Fields
    config: Fields
    source: str
    gpu: str | None
    skipped: str | None


@app.command()
def show(
    every_entry: Annotated[bool, typer.Option("--all", help="List every entry.")] = False, as_json: AsJson = False
) -> None:
    """Count the entries that serve this GPU, by kernel and source. Without a GPU, count those of every table."""
    with plain_messages():
        settings, facts = read_settings(), common.current_gpu()
        everything = read_sources(settings, None)
        rows = list(_rows_for_gpu(read_sources(settings, facts), facts) if facts else _all_rows(everything))
    tables = [{"source": source.origin, "path": str(source.path), **_describe(source.table)} for source in everything]
    folder = settings.folder_if_any
    if as_json:
        gpu = facts.name if facts else None
        print_json({"folder": folder and str(folder), "gpu": gpu, "tables": tables, "entries": rows})
        return
    for line in map(_entry_line, rows) if every_entry else _summary(rows):
        typer.echo(line)
    for table in tables:
        size = counted(table["entries"], "entry", "entries")
        typer.echo(f"{table['source']}: {table['gpu']['name']}, {size}, Triton {table['triton']}, {table['path']}")
    if settings.ignore_tables:
        typer.echo("TRINORM_IGNORE_CACHE=1, so no table is read.")
    elif folder is None:
        typer.echo(f"You have no tables, because {NO_FOLDER}")
    elif not any(source.origin == "user" for source in everything):
        typer.echo(f"You have no tables in {folder}. `trinorm tune` makes one.")


@app.command()
def path(as_json: AsJson = False) -> None:
    """Print the folder that holds your tables."""
    with plain_messages():
        folder = str(read_settings().folder)
    if as_json:
        print_json({"folder": folder})
    else:
        typer.echo(folder)


@app.command()
def clear(as_json: AsJson = False) -> None:
    """Remove your tables. Other files in the folder, and the shipped tables, stay."""
    with plain_messages():
        folder = read_settings().folder
        removed = storage.clear(folder)
    if as_json:
        print_json({"folder": str(folder), "removed": [str(file) for file in removed]})
    else:
        typer.echo(f"Removed {counted(len(removed), 'file', 'files')} from {folder}.")


@app.command()
def export(
    file: Annotated[Path, typer.Argument(help="A file that does not exist yet.")], as_json: AsJson = False
) -> None:
    """Write your tables for all GPUs to one file."""
    with plain_messages():
        folder = read_settings().folder
        tables = list(storage.read_folder(folder).values())
        if not tables:
            raise CommandError(f"there are no tables to export in {folder}. `trinorm tune` makes one.")
        try:
            with file.open("x", encoding="utf-8") as opened:
                opened.write(format_export(tables))
        except FileExistsError as error:
            raise CommandError(f"{file} already exists. Remove it, or choose another name.") from error
    _report("Exported", tables, "to", file, as_json)


@app.command("import")
def import_(file: Annotated[Path, typer.Argument(help="An export, or one table.")], as_json: AsJson = False) -> None:
    """Add a file's entries to your tables. Where both have an entry, the file's wins."""
    with plain_messages():
        tables = read_export(file)
        storage.merge(read_settings().folder, tables)
    _report("Imported", tables, "from", file, as_json)


def _entry_line(row: _Row) -> str:
    return f"{row['kernel']} {spelled(row['key'])} -> {spelled(row['config'])} ({_provenance(row)})"


def _summary(rows: Sequence[_Row]) -> Iterator[str]:
    counts = Counter((row["kernel"], _provenance(row)) for row in sorted(rows, key=lambda row: row["kernel"]))
    for (kernel, provenance), count in counts.items():
        yield f"{kernel}: {counted(count, 'entry', 'entries')} ({provenance})"
    if rows:
        yield "`trinorm cache show --all` lists every entry.\n"


def _provenance(row: _Row) -> str:
    gpu = f": {row['gpu']}" if row["gpu"] else ""
    return row["source"] + gpu + (f", skipped: {row['skipped']}" if row["skipped"] else "")


def _report(verb: str, tables: Sequence[Table], preposition: str, file: Path, as_json: bool) -> None:
    if as_json:
        print_json({"file": str(file), "tables": [_describe(table) for table in tables]})
        return
    sizes = (f"{counted(len(table.entries), 'entry', 'entries')} for {table.gpu.name}" for table in tables)
    typer.echo(f"{verb} {' and '.join(sizes) or 'nothing'} {preposition} {file}.")


def _describe(table: Table) -> dict[str, Any]:
    return {"gpu": fields_of(table.gpu), "triton": table.triton, "entries": len(table.entries)}


def _row(entry: Entry, source: Source | None, skipped: str | None = None) -> _Row:
    return {
        "kernel": entry.kernel,
        "key": entry.key,
        "config": entry.config,
        "source": source.origin if source else "heuristic",
        "gpu": source.table.gpu.name if source else None,
        "skipped": skipped,
    }


def _all_rows(sources: Sequence[Source]) -> Iterator[_Row]:
    return (_row(entry, source) for source in sources for entry in source.table.entries.values())


def _rows_for_gpu(sources: Sequence[Source], facts: DeviceFacts) -> Iterator[_Row]:
    """Each entry that look-up uses or has to skip, then the heuristic's choice for the usual keys that have none."""
    passes = usual_passes(OPERATIONS)
    tunables = {bucket.tunable for bucket in on_every_backend(passes, facts)}
    served = set()
    for source in sources:
        for identity, entry in source.table.entries.items():
            if identity not in served:
                misfit = _misfit([tunable for tunable in tunables if tunable.name == entry.kernel], entry, facts)
                if not misfit:
                    served.add(identity)
                yield _row(entry, source, misfit)
    for bucket in buckets_of(passes, facts):
        name, key = bucket.tunable.name, fields_of(bucket.key)
        if entry_id(name, key) not in served:
            yield _row(Entry(name, key, fields_of(choose(bucket.tunable, bucket.key, facts, ()).config)), None)


def _misfit(tunables: Sequence[Tunable[Any, Any]], entry: Entry, facts: DeviceFacts) -> str | None:
    if not tunables:
        return "this release has no such kernel"
    try:
        fits = any(fitting_config(tunable, tunable.key_type(**entry.key), facts, entry) for tunable in tunables)
    except Exception:
        # Look-up only meets keys that an operation made. Here a file supplies one, and it may make no sense.
        return "the kernel has no such key"
    return None if fits else "the config does not fit the kernel or this GPU"
