"""Starts the process that compiles, unless one has finished or is at work. The job never waits for it."""

import contextlib
import fcntl
import hashlib
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import torch

from trinorm.launcher.options import RunOptions
from trinorm.launcher.precompile.calls import file_of

_COMPILER = Path(__file__).with_name("compiler.py")
# A process ends when its standard input is closed, so these must live as long as the job.
_running: list[subprocess.Popen[bytes]] = []


def start(tool: str, options: RunOptions) -> None:
    triton = importlib.util.find_spec("triton")
    # Unlike `is_available`, counting the GPUs leaves a later fork able to use them.
    if not (triton and triton.origin and torch.cuda.device_count()) or os.environ.get("TRINORM_BACKEND") == "torch":
        return
    # The receipt may be locked by another job, or lie in a read-only cache. The job then compiles what it lacks.
    with contextlib.suppress(OSError), open(_receipt(tool, triton.origin, options), "ab") as receipt:
        fcntl.flock(receipt, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.fstat(receipt.fileno()).st_size:
            return
        variables = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "OMP_NUM_THREADS": "1"}
        process = subprocess.Popen(
            [sys.executable, _COMPILER, tool, json.dumps(options)],
            env={name: value for name, value in os.environ.items() if name != "TRINORM_RUN"} | variables,
            stdin=subprocess.PIPE,
            stdout=receipt,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        _running.append(process)
        print("trinorm: Compiling kernels in the background. Later runs find them on disk.", file=sys.stderr)


def _receipt(tool: str, triton: str, options: RunOptions) -> Path:
    """It lies in Triton's cache, so that both are emptied together. Installing trinorm or Triton renames it."""
    home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")
    folder = Path(os.environ.get("TRITON_CACHE_DIR") or os.path.join(home, ".triton", "cache"))
    folder.mkdir(parents=True, exist_ok=True)
    identity = [os.path.getmtime(file_of(tool)), os.path.getmtime(triton), options["precision"], options["memory"]]
    return folder / f"trinorm-{tool}-{hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]}"
