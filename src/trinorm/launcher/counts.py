"""What the models of one process have run."""

import atexit
import multiprocessing.util
import os
import weakref

from torch import nn

from trinorm.launcher.ledger import Ledger
from trinorm.patch.report import tally_of_calls, tally_of_lost_graphs
from trinorm.patch.state import calls_of, recipe_of
from trinorm.patch.summary import WITHOUT_KERNELS, Tally
from trinorm.runtime.plan.route import without_kernels


class Counts:
    """They go to the ledger when the process ends. They keep no model alive."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._living: dict[int, tuple[str, str, dict[tuple[str, str], int]]] = {}
        self._final, self._accounted = Tally(), Tally()
        os.register_at_fork(after_in_child=self._take_news)
        atexit.register(self._enter)
        multiprocessing.util.register_after_fork(self, Counts._enter_when_the_worker_ends)

    def add(self, tally: Tally) -> None:
        self._ledger.announce()
        self._final.update(tally)

    def follow(self, module: nn.Module) -> None:
        """Count the calls of a switched module."""
        self._ledger.announce()
        self._living[id(module)] = (type(module).__name__, recipe_of(module).description, calls_of(module))
        weakref.finalize(module, self._retire, id(module))

    def _retire(self, key: int) -> None:
        self._final.update(tally_of_calls(*self._living.pop(key)))

    def _take_news(self) -> Tally:
        """What is neither in the ledger yet, nor for the parent of this fork to enter."""
        tally = Tally((WITHOUT_KERNELS, name, reason) for name, reason in without_kernels.items())
        tally.update(tally_of_lost_graphs())
        for followed in list(self._living.values()):
            tally.update(tally_of_calls(*followed))
        tally.update(self._final.copy())
        news, self._accounted = tally - self._accounted, tally
        return news

    def _enter(self) -> None:
        self._ledger.enter(self._take_news())

    def _enter_when_the_worker_ends(self) -> None:
        # A process that multiprocessing forked runs these, and none of atexit's functions.
        multiprocessing.util.Finalize(None, self._enter, exitpriority=0)
