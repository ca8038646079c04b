"""Real processes in one gloo group on the loopback interface, which stay up and run one function after another."""

import datetime
import importlib
import multiprocessing.connection
import os
import sys
import traceback
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

COLLECTIVE_SECONDS = 120
ANSWER_SECONDS = 300


class Team:
    """`team(function, *arguments)` calls `function(mesh, *arguments)` on every rank, and returns each rank's result."""

    def __init__(self, count, folder):
        self.count, self._folder, self._starts = count, folder, 0
        self._processes, self._pipes = [], []

    def __call__(self, function, *arguments, backend="auto", **keywords):
        if not self._processes:
            self._start()
        try:
            for pipe in self._pipes:
                pipe.send((function.__module__, function.__name__, arguments, keywords, backend))
            return self._answers()
        except BaseException:
            # The other ranks may be waiting in a collective.
            self.stop()
            raise

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []

    def _start(self):
        self._starts += 1
        context, store = multiprocessing.get_context("forkserver"), self._folder / f"store-{self._starts}"
        context.set_forkserver_preload(["support.rank_environment"])
        for rank in range(self.count):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, self.count, store, theirs), daemon=True)
            with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
                process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def _answers(self):
        answers = {}
        while waiting := [pipe for pipe in self._pipes if pipe not in answers]:
            ready = multiprocessing.connection.wait(waiting, ANSWER_SECONDS)
            assert ready, f"{len(waiting)} of {self.count} ranks did not answer"
            for pipe in ready:
                failure, answers[pipe] = pipe.recv()
                assert not failure, f"on rank {self._pipes.index(pipe)}:\n{failure}"
        return [answers[pipe] for pipe in self._pipes]


def _serve(rank, count, store, pipe):
    importlib.import_module("support.rank_environment")
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=COLLECTIVE_SECONDS)
    dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=count, timeout=timeout)
    mesh = init_device_mesh("cpu", (count,))
    while True:
        module, name, arguments, keywords, os.environ["TRINORM_BACKEND"] = pipe.recv()
        torch.manual_seed(0)  # so every rank draws the same whole tensors
        try:
            pipe.send((None, getattr(importlib.import_module(module), name)(mesh, *arguments, **keywords)))
        except BaseException:
            pipe.send((traceback.format_exc(), None))
