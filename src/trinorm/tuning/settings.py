"""The environment variables that steer tuning, and the warnings that it gives only once."""

import os
import warnings
from pathlib import Path
from typing import NamedTuple

import platformdirs

from trinorm.runtime.signals import raise_if_interruption

NO_FOLDER = "there is no home folder for your tuning tables. Set TRINORM_CACHE_DIR to an absolute path."

_warned: set[str] = set()


class SettingError(ValueError):
    """An environment variable has a value that is none of its choices, or is needed and not set."""


class Settings(NamedTuple):
    mode: str
    cache_dir: str | None
    ignore_tables: bool

    @property
    def folder_if_any(self) -> Path | None:
        """None where it lies in a home that the user lacks, as in a container run under a bare user id."""
        try:
            return Path(self.cache_dir or platformdirs.user_cache_dir("trinorm")).expanduser()
        except RuntimeError as error:
            raise_if_interruption(error)
            return None

    @property
    def folder(self) -> Path:
        folder = self.folder_if_any
        if folder is None:
            raise SettingError(NO_FOLDER)
        return folder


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
    if settings.folder_if_any is None:
        warn_once(f"trinorm's tuning results serve this process alone, because {NO_FOLDER}")
    elif settings.cache_dir is None and _is_in_container():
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
