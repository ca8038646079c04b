"""`trinorm check`: what is installed, which back end serves each operation and why, and whether it is right."""

import math
import platform
import textwrap
from collections.abc import Sequence
from typing import Literal, TypedDict

import torch
import typer
from torch import Tensor

from trinorm import __version__
from trinorm.cli import common
from trinorm.cli.common import AsJson, CommandError, console, plain_messages, plain_table, print_json
from trinorm.ops.registry import OPERATIONS
from trinorm.runtime.arithmetic import resolved
from trinorm.runtime.backend import requested_backend, triton_version
from trinorm.runtime.operation import Case, Operation
from trinorm.runtime.plan.cache import forget_plans
from trinorm.runtime.plan.route import collecting_routes
from trinorm.runtime.torch.tie import tie
from trinorm.runtime.verify.random_pass import draw, evaluate, relative_error, widened
from trinorm.tuning.lookup import read_sources
from trinorm.tuning.settings import read_settings
from trinorm.tuning.table import Fields, Gpu, fields_of

# Plain PyTorch has no TF32 for one call, and the kernels make each fp32 product from three TF32 ones.
_LEAST_LIMITS = {"tf32": 2**-10, "ieee": 1e-6}
_WITHOUT_TRITON = (
    "Triton is not installed. PyTorch's builds for GPUs on Linux bring it: install one of them with its dependencies."
)


class _Result(TypedDict):
    operation: str
    mode: Literal["inference", "training"]
    backends: list[str]
    passed_over: dict[str, str]
    status: Literal["ok", "wrong", "failed"]
    error: float | None
    limit: float | None
    failure: str | None


class _Report(TypedDict):
    versions: dict[str, str | None]
    gpu: Fields | None
    backend: str
    tuning: str
    tables: list[dict[str, str]]
    operations: list[_Result]
    ok: bool


def check(as_json: AsJson = False) -> None:
    """Show versions, the device and each operation's back end, and test each operation's result."""
    with plain_messages():
        try:
            backend = requested_backend()
        except ValueError as error:
            raise CommandError(error) from error
        settings, gpu = read_settings(), common.current_gpu()
        sources = read_sources(settings, gpu) if gpu else []
        device = gpu.device if gpu else torch.device("cpu")
        cases = [(each, case) for each in OPERATIONS for case in each.cases.examples(gpu is not None) if case.name]
        results = [
            _examine(operation, case, device, training)
            for operation, case in cases
            for training in ((False, True) if operation.trains else (False,))
        ]
    report: _Report = {
        "versions": _versions(),
        "gpu": fields_of(Gpu.of(gpu)) if gpu else None,
        "backend": backend,
        "tuning": settings.mode,
        "tables": [{"source": source.origin, "path": str(source.path)} for source in sources],
        "operations": results,
        "ok": all(result["status"] == "ok" for result in results),
    }
    if as_json:
        print_json(report)
    else:
        _print(report)
    if not report["ok"]:
        raise typer.Exit(1)


def _versions() -> dict[str, str | None]:
    try:
        triton = triton_version()
    except Exception as error:
        triton = f"broken ({type(error).__name__}: {error})"
    return {
        "trinorm": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": triton,
        "rocm" if torch.version.hip else "cuda": torch.version.hip or torch.version.cuda,
    }


def _examine(operation: Operation, case: Case, device: torch.device, training: bool) -> _Result:
    """Judge against float64, allowing about twice the error of plain PyTorch in the same dtype, or else one ulp."""
    inputs, failure = draw(operation, case, device), None
    options = operation.settle(inputs, case.autocast, case.arguments)
    forget_plans()
    with collecting_routes() as routes:
        try:
            ours = evaluate(operation, inputs, options, training, tie(operation))
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
    result: _Result = {
        "operation": case.name,
        "mode": "training" if training else "inference",
        "backends": list(dict.fromkeys(route.backend for route in routes)) or ([] if failure else ["torch"]),
        "passed_over": {backend: why for route in routes for backend, why in route.passed_over.items()},
        "status": "failed",
        "error": None,
        "limit": None,
        "failure": failure,
    }
    if failure:
        return result
    eager = evaluate(operation, inputs, options, training)
    exact = evaluate(operation, *widened(inputs, options, torch.float64), training)
    least = _LEAST_LIMITS.get(getattr(resolved(options, device), "arithmetic", ""), 0.0)
    judged = [_error_and_limit(ours[name], eager[name], exact[name], least) for name in exact]
    worst, limit = max(judged, key=lambda pair: pair[0] / pair[1])
    result["status"] = "ok" if worst <= limit else "wrong"
    result["error"], result["limit"] = worst if math.isfinite(worst) else None, limit
    return result


def _error_and_limit(ours: Tensor, eager: Tensor, exact: Tensor, least: float) -> tuple[float, float]:
    error = relative_error(ours, exact) if ours.shape == exact.shape else math.inf
    # Two errors of a few elements differ by chance.
    factor = 2 + 4 / math.sqrt(exact.numel())
    limit = max(factor * relative_error(eager, exact), torch.finfo(eager.dtype).eps, least)
    return math.inf if math.isnan(error) else error, limit


def _print(report: _Report) -> None:
    typer.echo(", ".join(f"{name} {version or 'none'}" for name, version in report["versions"].items()))
    gpu = report["gpu"]
    card = gpu and f"{gpu['name']}, {gpu['arch']}, {gpu['sm_count']} SMs, {int(gpu['memory']) / 2**30:.0f} GiB"
    typer.echo(f"Device: {card or 'CPU (torch finds no GPU)'}")
    typer.echo(f"TRINORM_BACKEND: {report['backend']}, TRINORM_TUNING: {report['tuning']}")
    for table in report["tables"]:
        typer.echo(f"Tuning table ({table['source']}): {table['path']}")
    results = report["operations"]
    listing = plain_table("operation", "mode", "back end", "error", "limit", "result")
    for result in results:
        figures = ("" if figure is None else f"{figure:.1e}" for figure in (result["error"], result["limit"]))
        listing.add_row(result["operation"], result["mode"], ", ".join(result["backends"]), *figures, result["status"])
    console().print("", listing, "")
    for note in _notes(results):
        typer.echo(note)
    if report["versions"]["triton"] is None:
        typer.echo(_WITHOUT_TRITON)
    if not report["ok"]:
        typer.echo("Some operations failed or gave a wrong result.")
    elif all(result["backends"] == ["torch"] for result in results):
        typer.echo("All results are right, but no kernel ran: plain PyTorch served every operation.")
    else:
        typer.echo("All results are right.")


def _notes(results: Sequence[_Result]) -> list[str]:
    affected: dict[tuple[str, str], dict[str, None]] = {}
    for result in results:
        causes = [(f"Not {backend}", textwrap.shorten(why, 200)) for backend, why in result["passed_over"].items()]
        for cause in [*causes, ("Failed", result["failure"])] if result["failure"] else causes:
            affected.setdefault(cause, {})[result["operation"]] = None
    return [f"{what} for {', '.join(operations)}: {why}" for (what, why), operations in affected.items()]
