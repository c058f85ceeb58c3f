import pytest

from driftgate.core.checks import Limits
from driftgate.core.config import ConfigError
from driftgate.core.policy import Policy, load_policy, shipped_policies, stored_policy
from driftgate.core.policy.shipped import default_tables


def test_every_shipped_policy_loads_and_differs():
    assert {"default", "exact", "tokens-only", "near-tie"} <= shipped_policies().keys()
    bound = {"divergence": {"max_kl": 0.1}}
    assert len({load_policy(name, bound).hash for name in shipped_policies()}) == len(shipped_policies())


def test_a_file_changes_only_the_keys_that_it_names(write_policy):
    policy, default = load_policy(write_policy("[kl]\nmax_mean_kl = 1")), load_policy("default")
    assert (policy.kl.max_mean_kl, policy.kl.slack_tokens, policy.drift) == (
        1,
        default.kl.slack_tokens,
        default.drift,
    )


def test_the_hash_follows_the_rules_and_not_the_wording(write_policy):
    default = load_policy("default").hash
    assert load_policy(write_policy('description = "ours"  # a comment')).hash == default
    assert load_policy(write_policy("[kl]\nmax_mean_kl = inf")).hash != default


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[kl]\nmax_mean_k = 1", "kl.max_mean_k: unknown key. Did you mean max_mean_kl?"),
        ("[kl]\nzzz = 1", "kl.zzz: unknown key. Use one of: action, "),
        ("[drif]\naction = 'log'", "drif: unknown key. Did you mean drift?"),
        ("tie_nats = 1", "tie_nats: unknown key here. Put it under [agreement]."),
        ("[kl]\naction = 'warn'", "kl.action: should be 'block', 'log' or 'off', not 'warn'"),
        ("[kl]\nmax_mean_kl = -1", "kl.max_mean_kl: should be greater than or equal to 0, not -1"),
        ("[kl]\nmax_mean_kl = nan", "kl.max_mean_kl: should be greater than or equal to 0, not nan"),
        ("[kl]\nmax_mean_kl = '0.1'", "kl.max_mean_kl: should be a valid number, not '0.1'"),
        ("[kl]\nmax_mean_kl = true", "kl.max_mean_kl: should be a valid number, not True"),
        ("", "the policy is empty"),
        ("[[waivers]]\ncheck='kl'\nbuild='b'\nreason='r'", "waivers.0.expires: is required"),
        ("[waivers]\ncheck='kl'", "waivers: write each one under its own [[waivers]]"),
        ("extends = 'mine.toml'", "extends: should be one of default, exact"),
        ("kl = 3", "kl: should be a table, not 3"),
        ("version = 2", "version: this release reads version 1, not 2"),
        ('"\\u001b[2J" = 1', "'\\x1b[2J': unknown key."),
        ("[kl\n", "not valid TOML: Expected ']' at the end of a table declaration (at line 1"),
        ("a = " + "[" * 5000, "values are nested too deeply"),
        ("#" * (2 << 20), "larger than the limit of 1 MiB"),
    ],
    ids=lambda value: value[:24],
)
def test_a_mistake_gives_the_file_the_key_and_the_fix(write_policy, text, message):
    path = write_policy(text)
    with pytest.raises(ConfigError) as error:
        load_policy(path)
    assert str(error.value).startswith(f"{path}: {message}")


def test_an_unknown_name_lists_the_shipped_ones():
    with pytest.raises(
        ConfigError, match=r"defualt: no such policy\. Give a file, or one of: default, exact"
    ):
        load_policy("defualt")


def test_a_file_saved_on_windows_is_the_same_policy(tmp_path):
    path = tmp_path / "policy.toml"
    path.write_bytes(b"\xef\xbb\xbf[kl]\r\nmax_mean_kl = 0.25\r\n")
    assert load_policy(path).kl.max_mean_kl == 0.25
    path.write_text("[kl]\n", encoding="utf-16")
    with pytest.raises(ConfigError, match="Save it as UTF-8"):
        load_policy(path)


def test_measured_noise_is_checked_but_left_out_of_the_hash(tmp_path):
    path, spread = tmp_path / "fit.toml", "mean = 1, median = 1, p99 = 2, largest = 3"
    path.write_text(f"[noise]\nreplies = 60\nmean_kl = {{ {spread} }}")
    policy = load_policy(path)
    assert (policy.noise.mean_kl.largest, policy.hash) == (3, load_policy("default").hash)
    path.write_text(path.read_text().replace("median", "medain"))
    with pytest.raises(ConfigError, match=r"noise\.mean_kl\.medain: unknown key\. Did you mean median"):
        load_policy(path)


def test_a_new_key_changes_the_hash_only_of_a_policy_that_sets_it(write_policy):
    default = load_policy("default").hash
    assert load_policy(write_policy("verdict.stall_seconds = 30")).hash == default
    assert load_policy(write_policy("verdict.stall_seconds = 31")).hash != default


def test_a_new_check_changes_no_hash_and_stored_policies_still_open(monkeypatch):
    class Later(Policy):
        novelty: Limits

    today = load_policy("default")
    stored, digest = today.model_dump_json(), today.hash
    monkeypatch.setitem(default_tables(), "novelty", {"action": "block"})
    monkeypatch.setattr("driftgate.core.policy.load.Policy", Later)
    later = stored_policy(stored)
    assert (later.action("novelty"), later.hash) == ("block", digest)
    assert later.without(["novelty"]).hash != digest
