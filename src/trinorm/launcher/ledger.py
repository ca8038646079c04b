"""A folder in which the processes of a command leave their tallies. It is loaded before torch, so it imports none."""

import contextlib
import fcntl
import glob
import json
import os
import shutil
import tempfile
import time
from collections import Counter
from typing import Any

# Lightning's first rank starts the others, and ends without waiting for them.
_PATIENCE_SECONDS = 5
_PREFIX, _IN_USE = "trinorm-ledger-", ".open"


def new_folder() -> str:
    """It also removes those that killed commands have left."""
    known = tempfile.tempdir
    folder = tempfile.mkdtemp(prefix=_PREFIX)
    # That remembered TMPDIR, which the program may yet set.
    tempfile.tempdir = known
    for other in glob.glob(os.path.join(glob.escape(os.path.dirname(folder)), f"{_PREFIX}*{_IN_USE}")):
        _remove_unless_held(other)
    # Other commands see it under this name only once it is held.
    hold(folder)
    os.rename(folder, folder + _IN_USE)
    return folder + _IN_USE


def hold(folder: str) -> None:
    """Until this process ends. Where a folder cannot be locked, no other command can lock it to remove it either."""
    with contextlib.suppress(OSError):
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH | fcntl.LOCK_NB)


def _remove_unless_held(folder: str) -> None:
    # It may be held, another user's, or gone already.
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.fstat(descriptor).st_uid == os.getuid():
            shutil.rmtree(folder)


class Ledger:
    """Each process has a file, which is empty and locked while it counts. No fault of the folder's may end the job."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._descriptors: dict[int, int] = {}  # by process id, since a fork inherits no lock

    def announce(self) -> None:
        """Say that this process will have a tally."""
        if os.getpid() not in self._descriptors:
            with contextlib.suppress(OSError):
                self._descriptors[os.getpid()] = descriptor = tempfile.mkstemp(dir=self._folder)[0]
                fcntl.lockf(descriptor, fcntl.LOCK_EX)

    def enter(self, tally: Counter[Any]) -> None:
        if tally:
            self.announce()
        if os.getpid() in self._descriptors:
            with contextlib.suppress(OSError), open(self._descriptors.pop(os.getpid()), "w") as file:
                json.dump(list(tally.items()), file)

    def close(self) -> tuple[Counter[Any], int]:
        """The sum of the tallies, and how many were announced and never entered."""
        total: Counter[Any] = Counter()
        missing, deadline = 0, time.monotonic() + _PATIENCE_SECONDS
        try:
            for name in os.listdir(self._folder) if os.path.isdir(self._folder) else ():
                try:
                    entries = json.loads(_read_once_unlocked(os.path.join(self._folder, name), deadline))
                    total.update({tuple(key): count for key, count in entries})
                except (OSError, ValueError):
                    missing += 1
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)
        return total, missing


def _read_once_unlocked(path: str, deadline: float) -> str:
    with open(path) as file:
        while time.monotonic() < deadline:
            try:
                fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                break
            except OSError:
                time.sleep(0.02)
        return file.read()
