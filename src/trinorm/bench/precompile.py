"""Runs a suite's cases in several processes before it is timed, so that the timed run finds its kernels compiled.

This is only a head start: whatever goes wrong here is reported if it does so again in the timed run.
"""

import contextlib
import dataclasses
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch

from trinorm.bench.case import Scale, compiled
from trinorm.bench.measure import measure
from trinorm.bench.suites import load_suite

# Neighbouring cases tend to share kernels, as a forward pass and its backward do.
_NEIGHBOURS = 2


@contextlib.contextmanager
def precompiled(name: str, scale: Scale, device: torch.device, processes: int) -> Iterator[None]:
    with tempfile.TemporaryDirectory(prefix="trinorm-bench-") as folder:
        caches = {
            "TORCHINDUCTOR_CACHE_DIR": folder,
            # Inductor would otherwise move Triton's cache into its own, at a different moment in each process.
            "TRITON_CACHE_DIR": os.environ.get("TRITON_CACHE_DIR") or os.path.join(folder, "kernels"),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
        }
        with mock.patch.dict(os.environ, caches):
            _compile_in_processes(name, scale, device, processes)
            # The compiler chose these by timings on a crowded card. It must choose again, or it would be cheated.
            for choice in Path(folder).rglob("*.best_config"):
                choice.unlink()
            yield


def room_for_processes(bytes_each: int) -> int:
    return min(len(os.sched_getaffinity(0)) - 1, torch.cuda.mem_get_info()[0] // bytes_each)


def _compile_in_processes(name: str, scale: Scale, device: torch.device, processes: int) -> None:
    groups = -(-len(list(load_suite(name).cases(scale))) // _NEIGHBOURS)
    count = min(processes, groups)
    # Nothing that is tuned on a crowded card may be stored.
    environment = os.environ | {"OMP_NUM_THREADS": "1", "TRINORM_TUNING": "off", "FLA_CACHE_RESULTS": "0"}
    with contextlib.ExitStack() as stack:
        workers = []
        for share in range(count):
            command = [sys.executable, "-m", __name__, name, scale, str(device), str(share), str(count)]
            worker = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        if device.type == "cuda":
            # The compiler takes many seconds to start, which this process can spend now.
            with contextlib.suppress(Exception):
                compiled(torch.neg)(torch.ones(8, device=device))
        for worker in workers:
            worker.wait()


def _compile_share(name: str, scale: Scale, device: str, share: str, count: str) -> None:
    for index, case in enumerate(load_suite(name).cases(scale)):
        if index // _NEIGHBOURS % int(count) == int(share):
            measure(dataclasses.replace(case, clocks=()), torch.device(device))


if __name__ == "__main__":
    _compile_share(*sys.argv[1:])  # type: ignore[arg-type]
