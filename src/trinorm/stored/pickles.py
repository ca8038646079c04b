"""What pickles name. New ones get public names, and those of the first release still find their private ones."""

import sys
import types
from typing import Any


def publish(package: str) -> None:
    """Have the package's classes pickle under their public names, so that their files may move."""
    module = sys.modules[package]
    for name in module.__all__:
        if isinstance(cls := getattr(module, name), type):
            cls.__module__ = package


def keep_released_names() -> None:
    _alias("trinorm.triangle")
    _alias("trinorm.triangle.weights", TriangleWeights=sys.modules["trinorm"].TriangleWeights)
    _alias("trinorm.patch.norm", NormRecipe=_Recipe)
    _alias("trinorm.patch.triangle", TriangleRecipe=_Recipe, Source=_Part, Snapshot=_Part, InPlace=_Part)


class _Recipe(dict[str, Any]):
    """Only its options are read: the module is probed again."""

    def __setstate__(self, fields: dict[str, Any]) -> None:
        self.update(fields)


class _Part:
    def __new__(cls, *fields: Any) -> "_Part":
        return super().__new__(cls)


def _alias(name: str, **contents: Any) -> None:
    sys.modules[name] = types.ModuleType(name)
    vars(sys.modules[name]).update(contents)
