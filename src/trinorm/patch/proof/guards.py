"""What a module's own code read in a proof. While all of it is the same, the proof holds."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from trinorm.patch.call import Declined, Manner
from trinorm.runtime.signals import raise_if_interruption

ABSENT = object()
REGISTRIES = ("_parameters", "_buffers", "_modules")


class Guards(NamedTuple):
    # Attributes of the module's parts, by path and name. They are looked up anew for each module of a stack.
    attributes: tuple[tuple[str, str], ...]
    # Each returns an attribute of a class or of another object, a global, a closure's or an environment variable.
    readers: tuple[Callable[[], Any], ...]
    attribute_values: list[Any]
    read_values: list[Any]
    # Names under which a part had no parameter, buffer or child.
    unregistered: tuple[tuple[str, str], ...] = ()

    def hold(self, parts: Mapping[str, dict[str, Any]]) -> bool:
        for path, name in self.unregistered:
            held = parts[path]
            if any(held[kind].get(name) is not None for kind in REGISTRIES):
                return False
        try:
            return [read() for read in self.readers] == self.read_values and [
                parts[path].get(name, ABSENT) for path, name in self.attributes
            ] == self.attribute_values
        except (RuntimeError, ValueError) as error:
            raise_if_interruption(error)
            # A value has become an array, whose comparison has no single truth.
            return False


class Proof(NamedTuple):
    guards: Guards
    verdict: Manner | Declined
