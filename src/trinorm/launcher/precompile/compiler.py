"""The process that compiles a tool's kernels into Triton's cache. It reads the card's properties, and no more.

Its standard output is the receipt, and the job holds its standard input open.
"""

import contextlib
import json
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Hashable, Iterable
from concurrent.futures import ProcessPoolExecutor

import torch
import triton

from trinorm.launcher.options import RunOptions
from trinorm.launcher.precompile import calls
from trinorm.runtime.backend import BACKENDS, CannotServe, device_obstacle, requested_backend
from trinorm.runtime.device import DeviceFacts, device_facts
from trinorm.runtime.internals import build_launcher
from trinorm.runtime.plan.launch import Launch
from trinorm.runtime.plan.record import Call, Plan
from trinorm.tuning.compile_worker import CompileOnlyDriver

# The input is not known yet. In tokens and atoms: the first needs nearly all kernels, and each other adds a few.
_LENGTHS = ((301, 2345), (384, 3001), (517, 4096), (1024, 8003), (150, 1170))
_SEQUENCES = 4096
_MOST_WORKERS = 12
_launches: list[Launch] = []


def calls_of(tool: str, options: RunOptions) -> list[Call]:
    overrides = {"arithmetic": options["precision"], "low_memory": options["memory"] == "low"}
    overrides = {name: value for name, value in overrides.items() if value}
    sizes = [calls.Sizes.of(tokens, atoms, _SEQUENCES) for tokens, atoms in _LENGTHS]
    return [call for each in sizes for call in calls.read(calls.file_of(tool).read_text(), each, overrides)]


def launches_of(wanted: Iterable[Call], facts: DeviceFacts) -> list[Launch]:
    """One of each variant, on the back end that will serve."""
    chosen = [each for each in BACKENDS if each != "torch" and requested_backend() in ("auto", each)]
    backends = [each for each in chosen if device_obstacle(each, facts) is None]
    launches: dict[Hashable, Launch] = {}
    for call in wanted:
        for backend in backends:
            with contextlib.suppress(CannotServe):
                launches |= {launch.variant: launch for launch in Plan(call, backend, facts).launches}
                break
    return list(launches.values())


def compile_all(launches: list[Launch], facts: DeviceFacts) -> None:
    """The workers are forks, which start at once and share memory. The tuner's would each import torch."""
    _launches[:] = launches
    triton.runtime.driver.set_active(CompileOnlyDriver(facts))
    workers = max(1, min(_MOST_WORKERS, len(os.sched_getaffinity(0)) - 1))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
        # Their errors are dropped: the job meets each again, and reports it.
        for index in range(len(launches)):
            pool.submit(_compile, index)


def _compile(index: int) -> None:
    compiled = _launches[index].compile()
    if not _launches[index].facts.is_amd:
        build_launcher(compiled)


def _end_with_the_job() -> None:
    os.read(0, 1)
    # The whole group, to end a running assembler too. Triton's cache is written atomically.
    os.killpg(0, signal.SIGKILL)


def main(tool: str, options: str) -> None:
    os.nice(10)
    threading.Thread(target=_end_with_the_job, daemon=True).start()
    # Triton prints to standard output when a kernel fails.
    with open(os.dup(1), "w") as receipt:
        os.dup2(2, 1)
        try:
            facts = device_facts(torch.device("cuda", 0))
            compile_all(launches_of(calls_of(tool, json.loads(options)), facts), facts)
        finally:
            receipt.write("finished\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
