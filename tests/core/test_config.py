"""A TOML file within the limit of 1 MiB cannot take much time or memory, nor crash its reader."""

import pytest

from driftgate.core.config import MAX_MESSAGE_LINES, ConfigError, read_toml
from driftgate.core.policy import load_policy
from driftgate.settings import ServeSettings, load_settings

WAIVER = '[[waivers]]\ncheck = "kl"\nbuild = "v1.2.3"\nreason = "Known. Accepted."\nexpires = 2030-01-01\n'
LONG_KEY = "values are nested too deeply: a key has more than 32 parts"
TOO_MANY = "holds more than the limit of 10,000 values"
EXCESSES = {
    "dotted key": ("a" + ".a" * 2000 + " = 1", LONG_KEY),
    "quoted and spaced parts": ("a" + ' . "b\\"" .\t\'c.\'' * 1000 + " = 1", LONG_KEY),
    "table's name": ("[description" + ".a" * 2000 + "]", LONG_KEY),
    "key in an inline table": ("x = {a" + ".a" * 2000 + " = 1}", LONG_KEY),
    "dotted keys within each other": (
        "description = " + ("{a" + ".a" * 30 + " = ") * 50 + "1" + "}" * 50,
        "values are nested too deeply",
    ),
    "unknown keys": ("".join(f"k{number} = 1\n" for number in range(10_001)), TOO_MANY),
    "empty waivers": ("waivers = [" + "{}," * 10_001 + "]", TOO_MANY),
    "whole waivers": (WAIVER * 2001, TOO_MANY),
    "long key": ("k" * 100_000 + " = 1", "a key may have up to 1,000 characters"),
    "huge number": ("description = 0x" + "f" * 10_000, "description: the number does not fit in 64 bits"),
}


@pytest.mark.parametrize("read", [load_policy, lambda path: load_settings(ServeSettings, {}, path)])
@pytest.mark.parametrize("excess", EXCESSES)
def test_an_excess_is_refused_by_name(tmp_path, read, excess):
    (text, message), path = EXCESSES[excess], tmp_path / "file.toml"
    path.write_text(text)
    with pytest.raises(ConfigError) as error:
        read(path)
    assert str(error.value).startswith(f"{path}: ")
    assert message in str(error.value)


def test_an_endless_device_is_refused():
    with pytest.raises(ConfigError, match="larger than the limit of 1 MiB"):
        load_policy("/dev/zero")


def test_only_the_first_mistakes_are_listed(write_policy):
    with pytest.raises(ConfigError) as error:
        load_policy(write_policy("".join(f"k{number} = 1\n" for number in range(100))))
    *listed, last = str(error.value).splitlines()
    assert (len(listed), last) == (MAX_MESSAGE_LINES, "... and 80 more")


def test_a_long_file_with_many_dots_is_read(write_policy, tmp_path):
    assert len(load_policy(write_policy("# " + "." * 200 + "\n" + WAIVER * 1000)).waivers) == 1000
    config = tmp_path / "config.toml"
    config.write_text("model_map = {" + ", ".join(f'"m.{n}" = "Qwen2.5-{n}.5B"' for n in range(200)) + "}")
    assert len(read_toml(config)["model_map"]) == 200
