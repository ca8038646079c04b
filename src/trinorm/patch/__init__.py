"""Switches the modules of an existing model to trinorm's kernels."""

from trinorm.patch.api import patch, unpatch

__all__ = ["patch", "unpatch"]
