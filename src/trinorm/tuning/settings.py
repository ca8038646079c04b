"""The environment variables that steer tuning, and the warnings that it gives only once."""

import os
import warnings
from pathlib import Path
from typing import NamedTuple

import platformdirs

_warned: set[str] = set()


class SettingError(ValueError):
    """An environment variable has a value that is none of its choices."""


class Settings(NamedTuple):
    mode: str
    cache_dir: str | None
    ignore_tables: bool

    @property
    def folder(self) -> Path:
        return Path(os.path.expanduser(self.cache_dir or platformdirs.user_cache_dir("trinorm")))


def read_settings() -> Settings:
    return Settings(
        _one_of("TRINORM_TUNING", "off", "ondemand", "aot"),
        os.environ.get("TRINORM_CACHE_DIR") or None,
        _one_of("TRINORM_IGNORE_CACHE", "0", "1") == "1",
    )


def warn_once(message: str) -> None:
    # Python's own memory of warnings is wiped whenever any library enters `catch_warnings`.
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def warn_if_results_are_ephemeral(settings: Settings) -> None:
    if settings.cache_dir is None and _is_in_container():
        warn_once(
            f"trinorm saves its tuning results in {settings.folder}, inside this container, so they will go with it. "
            "Set TRINORM_CACHE_DIR to a mounted folder to keep them."
        )


def _is_in_container() -> bool:
    has_marker = any(map(os.path.exists, ("/.dockerenv", "/run/.containerenv")))
    return has_marker or any(name in os.environ for name in ("KUBERNETES_SERVICE_HOST", "container"))


def _one_of(variable: str, *choices: str) -> str:
    """The variable's value, or the first choice where it is not set."""
    value = os.environ.get(variable) or choices[0]
    if value not in choices:
        raise SettingError(f"{variable} is {value!r}, expected one of {', '.join(choices)}")
    return value
