"""`trinorm tune`: find this GPU's fastest configurations, and store each as soon as it is known."""

import enum
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, TypedDict

import torch
import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from trinorm.cli import common
from trinorm.cli.common import AsJson, CommandError, console, counted, plain_messages, plain_table, print_json, spelled
from trinorm.ops.registry import OPERATIONS
from trinorm.runtime.backend import device_obstacle, triton_version
from trinorm.runtime.device import DeviceFacts
from trinorm.tuning import storage, tuner
from trinorm.tuning.buckets import Bucket, buckets_of, on_every_backend, usual_passes
from trinorm.tuning.lookup import choose, read_sources
from trinorm.tuning.settings import Settings, read_settings, warn_if_results_are_ephemeral, warn_once
from trinorm.tuning.store import forget_tables
from trinorm.tuning.table import Fields, Gpu, fields_of
from trinorm.tuning.tuner import Outcome, Task

_INTERRUPTED = 130


class Dtype(enum.Enum):
    bfloat16 = "bfloat16"
    float16 = "float16"
    float32 = "float32"


class _Previous(TypedDict):
    source: str
    config: Fields
    us: float | None


class _Rejected(TypedDict):
    config: Fields
    cause: str


class _Result(TypedDict):
    kernel: str
    key: Fields
    config: Fields | None
    us: float | None
    previous: _Previous
    speedup: float | None
    failure: str | None
    timed: list[dict[str, Fields | float]]
    skipped: list[_Rejected]
    wrong: list[_Rejected]


class _Report(TypedDict):
    gpu: str
    triton: str | None
    table: str
    seconds: float
    planned: int
    buckets: list[_Result]


def tune(
    operation: Annotated[
        str | None, typer.Argument(help="An operation such as norm, or one kernel such as norm.forward. Default: all.")
    ] = None,
    width: Annotated[
        list[int] | None,
        typer.Option(min=1, metavar="N", help="A width to tune; may be repeated. Default: the usual ones."),
    ] = None,
    dtype: Annotated[
        list[Dtype] | None, typer.Option(metavar="NAME", help="bfloat16, float16 or float32; may be repeated.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Tune the kernels for this GPU. An interrupted run keeps what it finished."""
    start = time.perf_counter()
    with plain_messages():
        settings, facts = read_settings(), _gpu_to_tune()
        tasks = _tasks(_select(operation, width or None, dtype or (), facts), settings, facts)
        storage.check_writable(settings.folder, Gpu.of(facts))
        warn_if_results_are_ephemeral(settings)
        outcomes = _run(tasks, settings, facts)
        forget_tables()
    report: _Report = {
        "gpu": facts.name,
        "triton": triton_version(),
        "table": str(settings.folder / Gpu.of(facts).file_name),
        "seconds": round(time.perf_counter() - start, 1),
        "planned": len(tasks),
        "buckets": [_describe(outcome, facts) for outcome in outcomes],
    }
    if as_json:
        print_json(report)
    else:
        _print_summary(report)
    if len(outcomes) < len(tasks):
        raise typer.Exit(_INTERRUPTED)
    if any(outcome.failure for outcome in outcomes):
        raise typer.Exit(1)


def _select(
    name: str | None, widths: Sequence[int] | None, dtypes: Sequence[Dtype], facts: DeviceFacts
) -> list[Bucket]:
    """An operation's buckets on the back end that serves it, or those of a kernel or a family of kernels."""
    torch_dtypes = [getattr(torch, dtype.value) for dtype in dtypes] or [None]
    passes = [each for dtype in torch_dtypes for each in usual_passes(OPERATIONS, widths, dtype)]
    if name is None or name in (operation.name for operation in OPERATIONS):
        return buckets_of([each for each in passes if name in (None, each.operation.name)], facts)
    kernels = dict.fromkeys(bucket.tunable.name for bucket in on_every_backend(usual_passes(OPERATIONS), facts))
    if name in kernels:
        return [bucket for bucket in on_every_backend(passes, facts) if bucket.tunable.name == name]
    if not any(kernel.startswith(f"{name}.") for kernel in kernels):
        choices = ", ".join([*(operation.name for operation in OPERATIONS), *sorted(kernels)])
        raise CommandError(f"the operation is {name!r}, expected one of {choices}")
    return [bucket for bucket in buckets_of(passes, facts) if bucket.tunable.name.startswith(f"{name}.")]


def _gpu_to_tune() -> DeviceFacts:
    facts = common.current_gpu()
    if facts is None:
        raise CommandError("tuning needs a GPU, and torch finds none")
    if obstacle := device_obstacle("triton", facts):
        raise CommandError(f"no kernel can be tuned, because the triton back end cannot run: {obstacle}")
    return facts


def _tasks(buckets: Sequence[Bucket], settings: Settings, facts: DeviceFacts) -> list[Task]:
    sources = read_sources(settings, facts)
    tasks = [Task(bucket, choose(bucket.tunable, bucket.key, facts, sources)) for bucket in buckets]
    if not tasks:
        raise CommandError(f"no kernel of this operation serves these widths and dtypes on {facts.name}")
    # After an interrupted run, the next one begins with what is still missing.
    return sorted(tasks, key=lambda task: task.incumbent.origin == "user")


def _run(tasks: Sequence[Task], settings: Settings, facts: DeviceFacts) -> list[Outcome]:
    outcomes: list[Outcome] = []
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console(stderr=True), transient=True, redirect_stdout=False) as progress:
        bar = progress.add_task("tuning", total=len(tasks))

        def keep(outcome: Outcome) -> None:
            if not outcome.failure:
                storage.merge(settings.folder, [outcome.as_table(facts)])
            outcomes.append(outcome)
            bucket = _describe(outcome, facts)
            progress.advance(bar)
            progress.console.print(f"[{len(outcomes)}/{len(tasks)}] {_line(bucket)}", soft_wrap=True)
            for wrong in bucket["wrong"]:
                warn_once(f"{bucket['kernel']} gave a wrong result with {spelled(wrong['config'])}: {wrong['cause']}")

        try:
            tuner.tune(tasks, facts, keep)
        except KeyboardInterrupt:
            progress.console.print("Interrupted.")
    return outcomes


def _describe(outcome: Outcome, facts: DeviceFacts) -> _Result:
    task, ranking = outcome.task, outcome.ranking
    times = ranking.microseconds if ranking else {}
    now, before = times.get(outcome.winner), times.get(task.incumbent.config)
    return {
        "kernel": task.bucket.tunable.name,
        "key": fields_of(task.bucket.key),
        "config": None if outcome.failure else fields_of(outcome.winner),
        "us": now,
        "previous": {"source": task.incumbent.origin, "config": fields_of(task.incumbent.config), "us": before},
        "speedup": before / now if now and before else None,
        "failure": outcome.failure,
        "timed": [{"config": fields_of(config), "us": us} for config, us in times.items()],
        "skipped": _with_causes(ranking.skipped if ranking else {}),
        "wrong": _with_causes(ranking.wrong if ranking else {}),
    }


def _with_causes(configs: Mapping[Any, str]) -> list[_Rejected]:
    return [{"config": fields_of(config), "cause": cause} for config, cause in configs.items()]


def _line(bucket: _Result) -> str:
    name, source = f"{bucket['kernel']} {spelled(bucket['key'])}", bucket["previous"]["source"]
    if bucket["failure"]:
        return f"{name}: not tuned, {bucket['failure']}"
    if bucket["config"] == bucket["previous"]["config"]:
        return f"{name}: {bucket['us']:.1f} µs, unchanged ({source})"
    gain = f"{bucket['speedup']:.2f}× over" if bucket["speedup"] else "replaces"
    return f"{name}: {bucket['us']:.1f} µs, {gain} the previous choice ({source})"


def _print_summary(report: _Report) -> None:
    tuned = [bucket for bucket in report["buckets"] if not bucket["failure"]]
    summary = plain_table("kernel", "buckets", "changed", "mean speed-up", "largest")
    for kernel in dict.fromkeys(bucket["kernel"] for bucket in tuned):
        buckets = [bucket for bucket in tuned if bucket["kernel"] == kernel]
        changed = sum(bucket["config"] != bucket["previous"]["config"] for bucket in buckets)
        gains = [bucket["speedup"] for bucket in buckets if bucket["speedup"]]
        figures = [f"{statistics.geometric_mean(gains):.2f}×", f"{max(gains):.2f}×"] if gains else []
        summary.add_row(kernel, str(len(buckets)), str(changed), *figures)
    if tuned:
        console().print(summary, "")
    done = f"Tuned {len(tuned)} of {counted(report['planned'], 'bucket', 'buckets')} for {report['gpu']}"
    typer.echo(f"{done} in {report['seconds']:.0f} s." + (f" Saved in {report['table']}" if tuned else ""))
