"""Checking the operator's input (TOML files, output paths, a CA file), with errors that say what to fix."""

import difflib
import functools
import os
import re
import ssl
import tomllib
from collections.abc import Iterable
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

from pydantic_core import ErrorDetails

MAX_FILE_BYTES = 1 << 20
MAX_VALUES = 10_000
MAX_DEPTH = 32
MAX_KEY_CHARACTERS = 1000
MAX_MESSAGE_LINES = 20

_LONG_DOTTED_KEY = re.compile(
    rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MAX_DEPTH}}}"""
)
"""Refused before parsing: tomllib's cost is quadratic in a dotted key's parts, so a 32 kB key takes 1 GB."""
_TOO_DEEP = "values are nested too deeply"


class ConfigError(Exception):
    """The operator's input cannot be used. The message says why, and how to fix it."""

    def __init__(self, message: str) -> None:
        """`message` has one line per mistake. It is cut short, since a wrong file can have thousands."""
        lines = message.split("\n")
        if (more := len(lines) - MAX_MESSAGE_LINES) > 1:
            lines[MAX_MESSAGE_LINES:] = [f"... and {more:,} more"]
        super().__init__("\n".join(lines))


def read_toml(file: Traversable) -> dict[str, Any]:
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ConfigError(f"{file}: larger than the limit of 1 MiB. Is it the right file?")
        text = data.decode("utf-8-sig")
        if _LONG_DOTTED_KEY.search(text):
            raise ConfigError(f"{file}: {_TOO_DEEP}: a key has more than {MAX_DEPTH} parts")
        table = tomllib.loads(text)
    except OSError as error:
        raise ConfigError(f"{file}: cannot be read: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{file}: not UTF-8 at byte {error.start}. Save it as UTF-8.") from error
    except ValueError as error:
        raise ConfigError(f"{file}: not valid TOML: {error}") from error
    except RecursionError as error:
        raise ConfigError(f"{file}: {_TOO_DEEP}") from error
    if problem := _exceeded_limit(table):
        raise ConfigError(f"{file}: {problem}")
    return table


def _exceeded_limit(table: dict[str, Any]) -> str | None:
    """Describe the first limit that the file exceeds. The limits keep checks fast and messages short."""
    found: list[tuple[str, Any, int]] = [("", table, 0)]
    for key, value, depth in found:
        if depth > MAX_DEPTH:
            return _TOO_DEEP
        if len(key) > MAX_KEY_CHARACTERS:
            return f"{key[:40]!r}...: a key may have up to {MAX_KEY_CHARACTERS:,} characters"
        if isinstance(value, int) and value.bit_length() > 64:
            return f"{printable(key)}: the number does not fit in 64 bits"
        if isinstance(value, dict | list):
            inner = value.items() if isinstance(value, dict) else ((key, each) for each in value)
            found += ((name, each, depth + 1) for name, each in inner)
        if len(found) - 1 > MAX_VALUES:
            return f"holds more than the limit of {MAX_VALUES:,} values. Is it the right file?"
    return None


def require_writable(
    path: Path, replace: bool = True, must_not_overwrite: Iterable[str | Path | None] = ()
) -> None:
    """Check an output path before any work is done. `must_not_overwrite` lists the input files."""
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise ConfigError(f"{path}: cannot be written. Give a file's name, in a folder that exists.")
    if path.resolve() in {Path(each).resolve() for each in must_not_overwrite if each}:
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
    """A context that trusts the system's certificate authorities, and any in `ca_file`."""
    context = ssl.create_default_context()
    try:
        if ca_file:
            context.load_verify_locations(ca_file)
    except ssl.SSLError as error:
        raise ConfigError(f"--ca-file {ca_file}: holds no certificate in PEM form") from error
    except OSError as error:
        raise ConfigError(f"--ca-file {ca_file}: cannot be read: {error.strerror}") from error
    return context
