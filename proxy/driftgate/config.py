"""Reading TOML files, and saying what is wrong in one: the file, the key and the fix."""

import difflib
import functools
import os
import ssl
import tomllib
from collections.abc import Iterable
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

from pydantic_core import ErrorDetails

MAX_FILE_BYTES = 1 << 20


class ConfigError(Exception):
    """The operator's input cannot be used. The message says why, and how to mend it."""


def read_toml(file: Traversable) -> dict[str, Any]:
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ConfigError(f"{file}: larger than the limit of 1 MiB. Is it the right file?")
        return tomllib.loads(data.decode("utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"{file}: cannot be read: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{file}: not UTF-8 at byte {error.start}. Save it as UTF-8.") from error
    except ValueError as error:
        raise ConfigError(f"{file}: not valid TOML: {error}") from error
    except RecursionError as error:
        raise ConfigError(f"{file}: values are nested too deeply") from error


def require_writable(path: Path, replace: bool = True, spare: Iterable[str | Path | None] = ()) -> None:
    """Refuse an output before the work that would fill it."""
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise ConfigError(f"{path}: cannot be written. Give a file's name, in a folder that exists.")
    if path.resolve() in {Path(each).resolve() for each in spare if each}:
        raise ConfigError(f"{path}: this command also reads that file. Choose another name for the output.")
    if path.exists() and not replace:
        raise ConfigError(f"{path} exists. Choose another --output, or give --force.")


def unknown_key(key: str, known: Iterable[str]) -> str:
    choices = list(known)
    if close := difflib.get_close_matches(key, choices, n=1):
        return f"unknown key. Did you mean {close[0]}?"
    return f"unknown key. Use one of: {', '.join(choices)}."


def bad_value(error: ErrorDetails) -> str:
    if error["type"] == "missing":
        return "is required"
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    rule = "should be a table" if error["type"] == "model_type" else error["msg"].removeprefix("Input ")
    return f"{rule}, not {error['input']!r:.60}"


def printable(text: str) -> str:
    """`text` as it can safely be shown on a terminal."""
    return text if text.isprintable() else repr(text)


@functools.cache
def tls_context(ca_file: Path | None) -> ssl.SSLContext:
    """Trusts the system's authorities, and those in `ca_file`."""
    context = ssl.create_default_context()
    try:
        if ca_file:
            context.load_verify_locations(ca_file)
    except ssl.SSLError as error:
        raise ConfigError(f"--ca-file {ca_file}: holds no certificate in PEM form") from error
    except OSError as error:
        raise ConfigError(f"--ca-file {ca_file}: cannot be read: {error.strerror}") from error
    return context
