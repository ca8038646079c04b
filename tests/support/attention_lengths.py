"""Prints how many kernels three lengths need, and the names of those that other lengths add. It compiles nothing."""

import json

import torch

from support.targets import TARGETS
from trinorm.ops.attention.api import BIASED_ATTENTION
from trinorm.ops.triangle_attention.api import TRIANGLE_ATTENTION
from trinorm.runtime.operation import Case, blank
from trinorm.runtime.rehearsal import Rehearsal
from trinorm.tuning.buckets import plans_of


def triangle(length):
    weights = next(iter(TRIANGLE_ATTENTION.cases.usual(None, torch.float32))).inputs
    shapes = {"x": (1, length, length, 128), "mask": (1, length, length), "update_scale": (1, 1, length, 1)}
    inputs = weights | {name: blank(shape, torch.float32) for name, shape in shapes.items()}
    return TRIANGLE_ATTENTION, Case(inputs, ("ending", True, 1e-5, True, False, None, None), autocast=torch.bfloat16)


def core(length):
    inputs = dict.fromkeys("qkv", blank((1, length, 4, length, 32), torch.bfloat16))
    inputs |= {"bias": blank((4, length, length), torch.float32), "mask": blank((length, 1, 1, length), torch.bool)}
    return BIASED_ATTENTION, Case(inputs, (None, None, False))


def samples_with_heads_last(length):
    inputs = dict.fromkeys("qkv", blank((5, length, 16, 24), torch.float32).transpose(1, 2))
    bias = blank((1, length, length, 384), torch.float32)[..., 16:32].movedim(3, 1)
    return BIASED_ATTENTION, Case(inputs | {"bias": bias}, (None, "ieee", False))


def variants(*lengths):
    rehearsals = [Rehearsal(*call(n), False) for call in (triangle, core, samples_with_heads_last) for n in lengths]
    plans = [plan for rehearsal in rehearsals for plan in plans_of(rehearsal, TARGETS["sm_90"])]
    return {launch.variant: launch.name for plan in plans for launch in plan.launches}


if __name__ == "__main__":
    known, later = variants(384, 517, 1024), variants(200, 202, 257, 512, 1001, 1500)
    print(json.dumps([len(known), [name for variant, name in later.items() if variant not in known]]))
