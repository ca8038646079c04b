"""Imported once by the process from which all ranks are forked, because these imports take longer than the tests."""

import importlib
import os
import sys

os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["TRITON_INTERPRET"] = "1"
for name in (
    "support.interpreter_repairs",
    "trinorm.ops.triangle_multiply.sharded.update",
    "torch.distributed.fsdp",
    "pytest",
):
    importlib.import_module(name)
