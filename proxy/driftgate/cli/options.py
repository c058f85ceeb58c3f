"""Builds a command's flags from its settings class, and turns a `ConfigError` into exit status 2."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click
from pydantic.fields import FieldInfo

from driftgate.core.config import ConfigError
from driftgate.core.setting_types import Address
from driftgate.settings import CommandSettings, Settings, flag, load_settings

Command = Callable[..., None]

_METAVARS = {
    **dict.fromkeys(("candidate", "control", "reference", "server"), "URL"),
    **dict.fromkeys(("candidate_key", "control_key", "reference_key", "server_key", "body_field"), "KEY"),
    **dict.fromkeys(("capture", "junit", "ca_file", "baseline"), "FILE"),
    **dict.fromkeys(("run", "model", "replica", "fleet"), "NAME"),
    "admin_token": "TOKEN",
    "model_map": "NAME=NAME",
    "policy": "NAME|FILE",
    "ledger": "FILE|URL",
    "shard": "I/N",
    "webhook": "ADDRESS",
    "stands_in_for": "TEXT",
}


class BadInput(click.ClickException):
    exit_code = 2


json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print the verdict object and nothing else."
)


drill_option = click.option("--drill", is_flag=True, help="Use the drill's requests in place of a log.")


def require_one_source(logs: tuple[str, ...], drill: bool) -> None:
    if bool(logs) == drill:
        raise click.UsageError("Give either a LOG or --drill.")


def output_options(about: str) -> Callable[[Command], Command]:
    output = click.option(
        "--output", required=True, type=click.Path(path_type=Path), metavar="FILE", help=about
    )
    force = click.option("--force", is_flag=True, help="Replace the output if it exists.")
    return lambda command: output(force(command))


def with_settings(kind: type[CommandSettings]) -> Callable[[Command], Command]:
    """Give a command one flag for each setting, and pass it the settings as its first argument."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(config: Path | None, **values: Any) -> None:
            flags = {name: values.pop(name) for name in kind.model_fields}
            given = {name: value for name, value in flags.items() if value not in (None, (), False)}
            try:
                command(load_settings(kind, given, config), **values)
            except ConfigError as error:
                raise BadInput(str(error)) from error

        about = "A TOML file of settings. Flags override DRIFTGATE_* variables, which override the file."
        decorated = click.option(
            "--config", type=click.Path(path_type=Path), metavar="FILE", envvar="DRIFTGATE_CONFIG", help=about
        )(run)
        in_order = sorted(  # server URLs first, and the settings that all commands share last
            kind.model_fields.items(),
            key=lambda item: (_METAVARS.get(item[0]) != "URL", item[0] in Settings.model_fields),
        )
        for name, field in reversed(in_order):
            shape: dict[str, Any] = {"metavar": _metavar(name, field), "multiple": name == "model_map"}
            option = click.option(
                flag(name), help=_help(field), **({"is_flag": True} if field.annotation is bool else shape)
            )
            decorated = option(decorated)
        return decorated

    return decorate


def _metavar(name: str, field: FieldInfo) -> str:
    if get_origin(field.annotation) is Literal:
        return "|".join(get_args(field.annotation))
    return _METAVARS.get(name, "HOST:PORT" if field.annotation is Address else "N")


def _help(field: FieldInfo) -> str:
    if field.is_required():
        return f"{field.description}  [required]"
    return f"{field.description}  [default: {field.default}]" if field.default else str(field.description)
