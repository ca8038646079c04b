"""Faults of the machine, put where plans meet them."""

import itertools

import torch

from trinorm.runtime import internals
from trinorm.runtime.backend import KernelUnavailable
from trinorm.runtime.plan.cache import forget_plans
from trinorm.runtime.plan.launch import Launch


def run_out_of_memory(monkeypatch, at, for_good=True):
    """At this allocation, counted from one over all later plans, and `for_good` at every later one."""
    allocator, count = internals.allocator, itertools.count(1)

    def scarce(like, device):
        def allocate():
            if (number := next(count)) == at or (for_good and number > at):
                raise torch.OutOfMemoryError("no room")
            return allocator(like, device)()

        return allocate

    monkeypatch.setattr(internals, "allocator", scarce)
    forget_plans()


def refuse_to_build(monkeypatch, is_refused, cause="too little shared memory"):
    build = Launch.build

    def build_or_refuse(launch):
        if is_refused(launch):
            raise KernelUnavailable(cause)
        build(launch)

    monkeypatch.setattr(Launch, "build", build_or_refuse)
    monkeypatch.setattr("trinorm.runtime.plan.route._warnings", {})
    forget_plans()
