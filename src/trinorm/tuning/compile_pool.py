"""Compiles many launches at once, in processes that share Triton's disk cache.

Threads would not do: Triton's front end holds the GIL. Nor would `multiprocessing`, which either forks a process that
has CUDA open or runs the user's script again. This is only a head start: the caller compiles whatever is missing when
it launches.
"""

import contextlib
import io
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import threading
from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Pipe
from typing import Any

from trinorm.runtime.plan.launch import Launch

_MOST_WORKERS = 16
_SECONDS_TO_START = 120
# A configuration that spills badly can keep ptxas busy for many minutes, and it would not win.
_SECONDS_TO_COMPILE = 90
_WORKER = (
    "import sys; sys.path[:] = sys.argv[2:]; from trinorm.tuning.compile_worker import serve; serve(int(sys.argv[1]))"
)
# It says nothing about the launch.
KILLED = "the compiler was killed, as it is when the host's memory runs out"

# What earlier pools of this process compiled. Tuning one more bucket of the same kernels then starts no process.
_finished: dict[Hashable, "Future[str | None]"] = {}


class CompilePool:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_worker_count(), thread_name_prefix="trinorm-compile")
        self._jobs = dict(_finished)
        self._workers: dict[int, _Worker] = {}
        self._lock = threading.Lock()
        self._closed = False

    def submit(self, launch: Launch) -> "Future[str | None]":
        """Start compiling. The result is None, or why the caller must not try to compile this launch itself."""
        variant = launch.variant
        if variant not in self._jobs:
            self._jobs[variant] = self._threads.submit(self._compile, launch)
        return self._jobs[variant]

    def close(self) -> None:
        done = {variant: job for variant, job in self._jobs.items() if job.done()}
        _finished.update({variant: job for variant, job in done.items() if job.exception() or job.result() != KILLED})
        self._threads.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            self._closed = True
            for worker in self._workers.values():
                worker.stop()
        self._threads.shutdown()

    def _compile(self, launch: Launch) -> str | None:
        thread = threading.get_ident()
        try:
            message = io.BytesIO()
            _KernelPickler(message).dump(launch)
            with self._lock:
                if self._closed:
                    return None
                if thread not in self._workers:
                    self._workers[thread] = _Worker()
                worker = self._workers[thread]
        except (pickle.PicklingError, AttributeError, TypeError, OSError):
            return None
        failure = worker.compile(message.getvalue())
        if failure:
            with self._lock:
                self._workers.pop(thread).stop()
        return failure


class _Worker:
    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        self._is_ready: bool | None = None
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _WORKER, str(theirs.fileno()), *map(str, sys.path)],
                env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def compile(self, message: bytes) -> str | None:
        if self._is_ready is None:
            self._is_ready = self._await_answer(_SECONDS_TO_START) is None
        if not self._is_ready:
            return None
        with contextlib.suppress(OSError):
            self._connection.send_bytes(message)
        return self._await_answer(_SECONDS_TO_COMPILE)

    def stop(self) -> None:
        # The whole group, to end a running ptxas too. Triton's cache is written atomically.
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _await_answer(self, seconds: float) -> str | None:
        try:
            if not self._connection.poll(seconds):
                return f"compiling took over {seconds} s"
            self._connection.recv_bytes()
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            return KILLED if self._process.returncode == -signal.SIGKILL else "the compiler crashed"
        return None


class _KernelPickler(pickle.Pickler):
    """Sends a Triton function by its name, as pickle does for a plain one."""

    def reducer_override(self, value: Any) -> Any:
        if hasattr(value, "arg_names") and hasattr(value, "fn"):
            return pkgutil.resolve_name, (f"{value.fn.__module__}:{value.fn.__qualname__}",)
        return NotImplemented


def _worker_count() -> int:
    # Under torchrun, each rank on this machine may be tuning. One core is left for the timing.
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    return max(1, min(_MOST_WORKERS, len(os.sched_getaffinity(0)) // ranks - 1))
