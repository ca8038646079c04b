"""`trinorm bench`."""

import contextlib
import copy
import dataclasses
import importlib.util
import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated
from unittest import mock

import torch
import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from trinorm.bench.case import Case, Scale
from trinorm.bench.measure import measure
from trinorm.bench.precompile import precompiled, room_for_processes
from trinorm.bench.report import Report, Row
from trinorm.bench.suites import SUITES, load_suite
from trinorm.bench.table import render
from trinorm.patch.call import kernel_obstacle
from trinorm.runtime.backend import requested_backend

_UNLIMITED_WIDTH = 200


def bench(
    suite: Annotated[str, typer.Argument(help=f"One of {', '.join(SUITES)}.")] = "triangle",
    quick: Annotated[bool, typer.Option("--quick", help="A few cases only. Works without a GPU.")] = False,
    json: Annotated[Path | None, typer.Option(metavar="FILE", dir_okay=False, help="Save every figure.")] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", dir_okay=False, help="Save a picture.")] = None,
) -> None:
    """Check trinorm's results, then time it beside PyTorch and whichever peers are installed."""
    try:
        requested_backend()
        chosen = load_suite(suite)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error
    _check_outputs(json, plot)
    on_gpu = torch.cuda.is_available()
    if not on_gpu and not quick:
        raise typer.BadParameter("PyTorch sees no GPU. Add --quick to run a small case on the CPU.")
    device = torch.device("cuda" if on_gpu else "cpu")
    scale: Scale = "tiny" if not on_gpu else "quick" if quick else "full"
    report = Report.begin(suite, device)
    interrupted = False
    # Where no kernel serves, a patched layer would run its own forward, and be compared with itself.
    formulas = {"TRINORM_BACKEND": "torch"} if not on_gpu and kernel_obstacle(device) else {}
    try:
        with mock.patch.dict(os.environ, formulas), _head_start(suite, scale, device):
            for row in _measure_with_progress(list(chosen.cases(scale)), device):
                report.rows.append(row)
    except KeyboardInterrupt:
        interrupted = True
    if json:
        json.write_text(report.to_json(), encoding="utf-8")
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = _UNLIMITED_WIDTH
    if on_gpu:
        console.print(render(report, chosen))
    else:
        console.print(render(_without_times(report), dataclasses.replace(chosen, summary=lambda rows: ())))
        console.print("No GPU: this checked trinorm's formulas on the CPU, whose time is not a kernel speed.")
    if plot:
        importlib.import_module("trinorm.bench.plot").plot(report, chosen, plot)
    for fault in report.faults:
        typer.echo(fault, err=True)
    if interrupted or report.faults:
        raise typer.Exit(130 if interrupted else 1)


def _without_times(report: Report) -> Report:
    report = copy.deepcopy(report)
    for cell in (cell for row in report.rows for cell in row.cells):
        cell.wall_us = None
    return report


def _check_outputs(json: Path | None, plot: Path | None) -> None:
    """Refuse before the run what would otherwise fail after it."""
    for option, path in (("--json", json), ("--plot", plot)):
        if path and not (path.parent.is_dir() and os.access(path if path.exists() else path.parent, os.W_OK)):
            raise typer.BadParameter(f"cannot write {path}: it is read-only, or has no folder", param_hint=option)
    if plot and not importlib.util.find_spec("matplotlib"):
        raise typer.BadParameter("it needs matplotlib, which trinorm's plot extra installs", param_hint="--plot")
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise typer.BadParameter(f"{plot} must end in .png, .svg or .pdf", param_hint="--plot")
    if json and plot and json.resolve() == plot.resolve():
        raise typer.BadParameter(f"--json and --plot both name {plot}")


def _head_start(suite: str, scale: Scale, device: torch.device) -> contextlib.AbstractContextManager[None]:
    bytes_each = load_suite(suite).precompile_bytes
    processes = room_for_processes(bytes_each) if bytes_each and device.type == "cuda" else 0
    if processes < 2:
        return contextlib.nullcontext()
    typer.echo(f"Compiling in up to {processes} processes.", err=True)
    return precompiled(suite, scale, device, processes)


def _measure_with_progress(cases: Sequence[Case], device: torch.device) -> Iterator[Row]:
    console = Console(stderr=True, highlight=False)
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    # A thread that redraws would disturb the wall times.
    with Progress(*columns, console=console, transient=True, auto_refresh=False) as progress:
        task = progress.add_task("", total=len(cases))

        def announce(done: int, contender: str) -> None:
            progress.update(task, completed=done, description=f"{cases[done].name}: {contender}", refresh=True)

        for done, case in enumerate(cases):
            if not console.is_terminal and device.type == "cuda":
                console.print(f"{done + 1}/{len(cases)} {case.name}", markup=False)
            yield measure(case, device, partial(announce, done))
