"""Prints, for each of some lengths, the kernels that it needs beyond those of three others. It compiles nothing."""

import json

import torch

from support.targets import TARGETS
from trinorm.ops.norm import cases as norm
from trinorm.ops.registry import OPERATIONS
from trinorm.ops.single_layer import cases as single_layer
from trinorm.ops.transition import cases as transition
from trinorm.ops.triangle_attention import cases as triangle_attention
from trinorm.ops.triangle_multiply import cases as triangle_multiply
from trinorm.runtime.operation import Case, blank
from trinorm.runtime.rehearsal import Rehearsal
from trinorm.tuning.buckets import plans_of

BF16, FP32 = torch.bfloat16, torch.float32


def prediction(n):
    """The calls that a patched Boltz-2 makes, by operation."""
    for width in (128, 64):
        for direction in ("outgoing", "incoming"):
            update = triangle_multiply._call(n, (width, width), FP32, autocast=BF16, direction=direction, add_input=True)
            yield "triangle_multiply", update
        inputs = triangle_attention._inputs(n, (width, 4, 128), FP32) | {"mask": blank((1, n, n), FP32)}
        for node in ("starting", "ending"):
            yield "triangle_attention", Case(inputs, triangle_attention._settings(node, add_input=True), autocast=BF16)
    for rows, width in ((n * n, 128), (n * n, 64), (500 * n, 64)):
        yield "transition", transition.case(rows, (width, 4 * width, width), FP32, autocast=BF16, add_input=True)
        yield "norm", norm._call("layer_norm", (rows, width), FP32)
    for width, hidden in ((384, 1536), (768, 1536)):
        yield "transition", transition.case(n, (width, hidden, width), FP32, precision="ieee")
        yield "norm", norm._call("layer_norm", (n, width), FP32)
    for keywords in (
        {"rows": (1, n), "width": 384, "heads": 16, "pair": 128, "optional": ("pair_norm_weight", "pair_weight")},
        {"rows": (1, n), "width": 768, "heads": 16, "condition": 768},
        {"rows": (n // 4, 32), "width": 128, "heads": 4, "condition": 128, "keys": 128},
    ):
        yield "single_layer", single_layer.case(**keywords, precision="ieee")


def variants(*lengths):
    operations = {operation.name: operation for operation in OPERATIONS}
    rehearsals = [Rehearsal(operations[name], case, False) for n in lengths for name, case in prediction(n)]
    plans = [next(plans_of(rehearsal, TARGETS["sm_90"])) for rehearsal in rehearsals]
    return {launch.variant: launch.name for plan in plans for launch in plan.launches}


if __name__ == "__main__":
    known = variants(384, 517, 1024)
    lengths = (200, 256, 301, 400, 512, 640, 768, 1001, 1280, 1500)
    print(json.dumps({n: [name for variant, name in variants(n).items() if variant not in known] for n in lengths}))
