"""What an H100 would run, found by planning alone. That needs a process in which Triton is not interpreting."""

import os
import subprocess
import sys

NEW_LENGTHS = """
import torch
from support.targets import TARGETS
from trinorm.ops.transition.api import TRANSITION
from trinorm.ops.transition.cases import case
from trinorm.runtime.rehearsal import Rehearsal
from trinorm.tuning.buckets import plans_of

def variants(n):
    shapes = [(n * n, 128), (n * n, 256), (500 * n, 64), (n, 384)]
    cases = [case(rows, (width, 4 * width, width), torch.bfloat16, mask=torch.bool) for rows, width in shapes]
    passes = [Rehearsal(TRANSITION, each, is_backward) for each in cases for is_backward in (False, True)]
    plans = [plan for each in passes for plan in plans_of(each, TARGETS["sm_90"])]
    assert {plan.backend for plan in plans} == {"hopper", "triton"}
    return {launch.variant: launch for plan in plans for launch in plan.launches}

known = variants(384)
new = [(n, each.name, each.settings) for n in (200, 517, 1499) for key, each in variants(n).items() if key not in known]
assert not new, new
"""


def test_a_new_length_compiles_nothing():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    subprocess.run([sys.executable, "-c", NEW_LENGTHS], env=environment, check=True, timeout=300)
