"""Stands in for what a folding tool imports for cloud storage, logging, searches, training and time limits."""

import importlib.machinery
import sys
from unittest import mock

_UNUSED = ("awscrt", "boto3", "botocore", "esm", "func_timeout", "ijson", "kalign", "lmdb", "memory_profiler")
_UNUSED += ("pdbeccdutils", "wandb")
# What the commands of OpenFold 3 and Protenix do need.
NEEDED = ("biotite", "ml_collections", "pydantic", "pytorch_lightning", "rdkit")


class _Finder:
    def find_spec(self, name, path=None, target=None):
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if name.split(".")[0] in _UNUSED else None

    def create_module(self, spec):
        return mock.MagicMock(__path__=[])

    def exec_module(self, module):
        pass


def stand_in():
    sys.meta_path.insert(0, _Finder())
    importlib.import_module("func_timeout").func_timeout = lambda timeout, func, args: func(*args)
