import pytest

from driftgate.core.config import ConfigError
from driftgate.settings import ServeSettings, load_settings

URLS = {"candidate": "http://127.0.0.1:1/v1/", "reference": "http://127.0.0.1:2"}


def test_the_defaults_are_safe():
    settings = load_settings(ServeSettings, URLS)
    assert (settings.listen.host, settings.admin.host) == ("127.0.0.1", "127.0.0.1")
    assert (settings.sample_rate, settings.mode, settings.keep_content) == (0.05, "log", "none")
    assert settings.candidate == "http://127.0.0.1:1"


def test_flags_win_over_variables_and_variables_over_the_file(tmp_path, monkeypatch):
    config = tmp_path / "driftgate.toml"
    config.write_text('sample-rate = 0.1\nmode = "block"\nrun = "file"\n[model_map]\na = "b"')
    monkeypatch.setenv("DRIFTGATE_SAMPLE_RATE", "0.2")
    monkeypatch.setenv("DRIFTGATE_RUN", "variable")
    monkeypatch.setenv("DRIFTGATE_LISTEN", "[::1]:9")
    settings = load_settings(ServeSettings, URLS | {"run": "flag"}, config)
    assert (settings.mode, settings.sample_rate, settings.run) == ("block", 0.2, "flag")
    assert (settings.model_map, str(settings.listen)) == ({"a": "b"}, "[::1]:9")


def test_a_name_map_comes_from_a_variable_too(monkeypatch):
    monkeypatch.setenv("DRIFTGATE_MODEL_MAP", "a=b, c=org/d")
    assert load_settings(ServeSettings, URLS).model_map == {"a": "b", "c": "org/d"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"sample_rate": "5"}, "--sample-rate should be less than or equal to 1, not '5'"),
        ({"sample_rate": "nan"}, "--sample-rate should be"),
        ({"listen": "somewhere"}, "--listen should be HOST:PORT"),
        ({"candidate": "localhost:8000"}, "--candidate should be a server's URL"),
        ({"reference": "http://me:secret@127.0.0.1"}, "--reference should hold no credentials"),
        ({"reference_key": "secret\r\nX: y"}, "--reference-key should be a line of text"),
    ],
)
def test_a_bad_flag_is_named_and_no_secret_is_shown(flags, message):
    with pytest.raises(ConfigError, match=message) as error:
        load_settings(ServeSettings, URLS | flags)
    assert "secret" not in str(error.value)


def test_a_bad_value_is_traced_to_its_variable_or_file(tmp_path, monkeypatch):
    config = tmp_path / "driftgate.toml"
    config.write_text("mode = 'loud'")
    monkeypatch.setenv("DRIFTGATE_QUEUE_MIB", "0")
    with pytest.raises(ConfigError) as error:
        load_settings(ServeSettings, {"candidate": URLS["candidate"]}, config)
    assert str(error.value).splitlines() == [
        "DRIFTGATE_QUEUE_MIB should be greater than 0, not '0'",
        "--reference is required",
        f"{config}: mode should be 'log' or 'block', not 'loud'",
    ]
    config.write_text("sample_rte = 1")
    with pytest.raises(ConfigError, match=r"sample_rte: unknown key\. Did you mean sample_rate\?"):
        load_settings(ServeSettings, URLS, config)
