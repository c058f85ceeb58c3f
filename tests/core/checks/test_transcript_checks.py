"""The checks beyond logprobs: what each catches, and what each must let pass."""

import math
import random
from dataclasses import replace

import pytest

from driftgate.core.apis.asked import NEUTRAL_SAMPLER, asked, sampler
from driftgate.core.apis.request import GenerationRequest
from driftgate.core.checks import health, prompt, sampling, stop, structure, text
from driftgate.core.checks.schema import Unchecked, broken_keywords
from driftgate.core.evidence import SAMPLING_BETS, Asked, Decoding, Delivered, Sampler, Served, Transcript
from driftgate.core.evidence.penalties import Penalties
from driftgate.core.policy import load_policy
from driftgate.core.verdict.bets import WrongSampler
from tests.support.evidence import evidence

LIMITS = load_policy("default").text
SERVED = Served(0, [1, 2, 3], [5, 6, 7], [{}, {}, {}])
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def transcript(content="", finish="length", calls=(), served=SERVED, **fields):
    return Transcript(served, delivered=Delivered(content, "", calls, finish), **fields)


def flags(check, *args, **fields):
    return bool(check.check(transcript(*args, **fields), LIMITS).findings)


@pytest.mark.parametrize(
    ("own", "theirs", "convicted"),
    [
        ("Today is 31 Dec 2026, Thursday. Hi", "Today is 01 Jan 2027, Friday. Hi", False),
        ("<s><s>Hi", "<s>Hi", True),
        ("Hi 12", "Hi 12", True),
        ("pay 100 to Mark", "pay 999 to Mary", True),
    ],
)
def test_prompts_may_differ_only_by_a_date(own, theirs, convicted):
    assert flags(prompt, rendered=[1, 9, 3], prompt_texts=(own, theirs)) == convicted


@pytest.mark.parametrize(
    ("decoded", "content", "fields", "convicted"),
    [
        (" Hello there.<|im_end|>", "Hello there.", {"finish": "stop"}, False),
        ("Hello<|im_end|>", "Hello<|im_end|>", {"finish": "stop"}, False),
        ("<|channel|>final<|message|>Hi<|return|>", "Hi", {"finish": "stop"}, False),
        ("Wait, it's so.", "Wait , it 's so .", {}, False),
        ("A fox \ufffd", "A fox ", {}, False),
        ("one two STOP", "one two ", {"asked": Asked(stops=("STOP",)), "finish": "stop"}, False),
        ("one two", "one two three", {"served": replace(SERVED, complete=False)}, False),
        ("one two three", "one twothree", {}, True),
        ("你好", "\ufffd\ufffd\ufffd好", {}, True),
        ("one two", "", {}, True),
        ("one two", "one two two", {}, True),
        ("<b>one</b> two", "<b>six</b> two", {}, True),
    ],
)
def test_text_must_be_what_the_tokens_decode_to(decoded, content, fields, convicted):
    assert flags(text, content, decoded=decoded, **fields) == convicted


@pytest.mark.parametrize(
    ("fields", "convicted"),
    [
        ({"finish": "stop", "end_tokens": {7: True}, "usage": (3, 3)}, False),
        ({"finish": "stop", "end_tokens": {7: False}}, True),
        ({"finish": "stop", "end_tokens": {7: False}, "served": replace(SERVED, complete=False)}, False),
        ({"end_tokens": {6: True}}, True),
        ({"end_tokens": {6: True}, "asked": Asked(passes_end=True)}, False),
        ({"end_tokens": {6: True}, "decoding": Decoding(steered=True, exotic=True)}, True),
        ({"asked": Asked(max_tokens=2)}, True),
        ({"asked": Asked(max_tokens=100)}, False),
        ({"usage": (3, 4)}, True),
        ({"content": "a END b", "decoded": "a END b", "asked": Asked(stops=("END",))}, True),
        ({"content": "a END", "decoded": "a END", "asked": Asked(stops=("END",), stop_may_show=True)}, False),
        ({"content": "xa", "decoded": "xab", "asked": Asked(stops=("b", "a"))}, False),
    ],
)
def test_the_ending_must_agree_with_the_tokens(fields, convicted):
    assert flags(stop, **fields) == convicted


@pytest.mark.parametrize(
    ("content", "finish", "convicted"),
    [
        ('{"city": "Oslo"}', "stop", False),
        ('{"city": "a\tb"}', "stop", False),
        ('{"city": "Os', "length", False),
        ('{"city": "Os', "stop", True),
        ('{"city": 3}', "stop", True),
        ("{}", "stop", True),
        ("Oslo is a", "length", True),
    ],
)
def test_an_enforced_format_must_fit(content, finish, convicted):
    def result(forbids):
        return structure.check(
            transcript(content, finish, asked=Asked(schema=CITY), grammar_forbids=forbids), LIMITS
        )

    assert (bool(result(True).findings), result(None).doubted, result(False).passed) == (
        convicted,
        convicted,
        True,
    )


def test_a_model_that_is_bad_at_a_schema_that_nothing_enforced_is_no_fault():
    def call(written, got, **fields):
        wanted = Asked(
            tools={"f": CITY}, strict_tools=frozenset("f" if fields else ""), must_call=bool(fields)
        )
        decoded = f'<tool_call>{{"name": "f", "arguments": {written}}}</tool_call>'
        return flags(structure, "", "tool_calls", (("f", got),), decoded=decoded, asked=wanted, **fields)

    assert not call('{"town": 1}', '{"town": 1}')
    assert not call('{"city": oops}', '{"city": oops}')
    assert call('{"city": "Oslo"}', '{"city": "Os')
    assert call('{"town": 1}', '{"town": 1}', enforces_calls=True, grammar_forbids=True)


@pytest.mark.parametrize(
    ("value", "schema", "broken"),
    [
        (11, {"maximum": 10}, {"maximum"}),
        (
            {"a": {"b": 1}},
            {"properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"required": ["c"]}}},
            {"required"},
        ),
        (
            "a" * 5000 + "!",
            {"$schema": "http://json-schema.org/draft-07/schema#", "pattern": "^(a+)+$"},
            {"pattern"},
        ),
        ([1, None], {"items": {"anyOf": [{"type": "integer"}, {"type": "null"}]}}, set()),
    ],
)
def test_the_whole_of_a_schema_is_validated(value, schema, broken):
    assert broken_keywords(value, schema) == broken


DOUBLING = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)} | {"60": {}}


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "http://127.0.0.1:1/s"},
        {"$ref": "#"},
        {"$ref": "#/$defs/0", "$defs": DOUBLING},
        {"patternProperties": {"(a+)+$": {}}},
        {"enum": list(range(100_000))},
        {"type": [{}]},
        7,
    ],
    ids=["remote", "endless", "exponential", "backtracking", "huge", "malformed", "no schema"],
)
def test_a_clients_schema_cannot_fetch_or_loop_and_its_reply_is_named_as_unverified(schema):
    with pytest.raises(Unchecked):
        broken_keywords({}, schema)
    assert structure.check(transcript("{}", "stop", asked=Asked(schema=schema)), LIMITS).unverified


def test_a_setting_left_to_an_unknown_default_leaves_sampling_out():
    def known(defaults, **body):
        return sampler(GenerationRequest("chat", body), defaults)

    assert known(NEUTRAL_SAMPLER) == Sampler(1, observed=True)
    without_top_p = {name: value for name, value in NEUTRAL_SAMPLER.items() if name != "top_p"}
    assert known(without_top_p, temperature=0.7) is None
    assert known(without_top_p, temperature=0.7, top_p=0.9).top_p == 0.9
    assert known(NEUTRAL_SAMPLER | {"repetition_penalty": 1.05}) is None
    assert known(NEUTRAL_SAMPLER | {"presence_penalty": None}) is None
    assert known(NEUTRAL_SAMPLER, seed="07") is None


def test_only_a_strict_tool_with_a_name_of_its_own_is_held_to_its_schema():
    tools = [("loose", False), ("strict", True), ("twice", True), ("twice", True)]
    body = {
        "tools": [
            {"function": {"name": name, "parameters": CITY, "strict": strict}} for name, strict in tools
        ]
    }
    wanted = asked(GenerationRequest("chat", body))
    assert {name for name in wanted.strict_tools if wanted.tools[name]} == {"strict"}


def test_arguments_that_the_model_itself_broke_are_not_blamed_on_the_parser():
    decoded = '<think>{"arguments": {"a":"x"}}</think>[TOOL_CALLS]f{"a": x}'
    assert not flags(
        structure, "", "tool_calls", (("f", '{"a": x}'),), decoded=decoded, asked=Asked(tools={"f": None})
    )


def chances(logprobs, settings, heat_first):
    """An engine's sampler, written plainly. Engines differ on whether the temperature comes first."""
    ranked = sorted(logprobs, key=logprobs.get, reverse=True)[: settings.top_k or None]
    filtered = {t: math.exp(logprobs[t] / (settings.temperature if heat_first else 1)) for t in ranked}
    kept, before = [], 0
    for token in ranked:
        if (
            before < settings.top_p * sum(filtered.values())
            and filtered[token] >= settings.min_p * filtered[ranked[0]]
        ):
            kept.append(token)
        before += filtered[token]
    weights = {token: math.exp(logprobs[token] / settings.temperature) for token in kept}
    return {token: weight / sum(weights.values()) for token, weight in weights.items()}


@pytest.mark.parametrize("heat_first", [True, False])
@pytest.mark.parametrize("penalty", [0, 1, -1])
def test_every_bet_on_an_honest_sampler_is_fair_or_worse_and_no_honest_token_is_outside(heat_first, penalty):
    rng, with_bets = random.Random(3), 0
    for _ in range(300):
        logits = [round(rng.gauss(0, 2) * 4) / 4 for _ in range(12)]  # rounded, so that some are tied
        logprobs = {t: value - math.log(sum(map(math.exp, logits))) for t, value in enumerate(logits)}
        settings = Sampler(
            rng.choice([0.3, 0.8, 1, 1.5]),
            rng.choice([0, 2, 3, 8]),
            rng.choice([1, 0.9, 0.5]),
            rng.choice([0, 0.1]),
            True,
        )
        expected = dict.fromkeys(SAMPLING_BETS, 0.0)
        *prompt, biased = rng.sample(range(12), 4)
        penalties = Penalties(repetition=penalty, bias={biased: -2 * penalty})
        moved = {token: penalty * rng.choice([0, 0.5, 3, 30]) for token in prompt} | {biased: 2 * penalty}
        picked_from = {token: value - moved.get(token, 0) for token, value in logprobs.items()}
        for token, chance in chances(picked_from, settings, heat_first).items():
            listed = dict.fromkeys(
                [token, *sorted(logprobs, key=logprobs.get, reverse=True)]
            )  # as vLLM lists them
            row = {each: logprobs[each] for each in list(listed)[:5]}
            served = Served(0, prompt, [token], [row], penalties=penalties)
            result = sampling.check(Transcript(served, sampler=settings), LIMITS)
            assert not result.findings
            with_bets += not result.left_out
            expected = {
                name: total + chance * math.exp(result.measures.get(name, 0))
                for name, total in expected.items()
            }
        assert max(expected.values()) <= 1 + 1e-9, (settings, logits)
    assert with_bets > 10


def test_only_tokens_that_nothing_lowered_can_put_a_draw_outside_top_k():
    row = {0: -1.0, 1: -1.5, 2: -2.0, 3: -2.5, 4: -3.0}

    def outside(prompt, penalties):
        served = Served(0, prompt, [3], [row], penalties=penalties)
        return bool(sampling.check(Transcript(served, sampler=Sampler(1, top_k=2)), LIMITS).findings)

    assert outside([0], Penalties(repetition=1))
    assert not outside([0, 1], Penalties(repetition=1))
    assert not outside([], Penalties(repetition=1))
    assert not outside([0], Penalties(bias={3: 5}))
    assert not outside([0], Penalties(min_tokens=1))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("top_k", [0, 10**30])
def test_a_row_with_a_huge_gap_still_gives_its_bet(top_k):
    """All that an honest tail can weigh here is the rounding, 1 part in 1,001."""
    row = {0: 0.0, 1: -3000.0, 2: -3001.0, 3: -3002.0, 4: -3003.0}
    drawn = Transcript(Served(0, [1], [4], [row]), sampler=Sampler(1, top_k, observed=True))
    assert sampling.check(drawn, LIMITS).measures["hotter"] == pytest.approx(math.log(1001))


def test_a_draw_that_may_repeat_an_earlier_one_is_no_bet():
    row = {0: -1.0, 1: -1.5, 2: -2.0, 3: -2.5, 4: -3.0}
    once = Transcript(Served(0, [1], [1], [row]), sampler=Sampler(1, observed=True))
    twice = replace(once, served=Served(0, [1], [1, 1], [row, row]), repeated_draws=frozenset({1}))
    assert sampling.check(twice, LIMITS).measures == sampling.check(once, LIMITS).measures


def test_one_reply_never_settles_the_sampler():
    bet, damning = WrongSampler(threshold=2900), dict.fromkeys(SAMPLING_BETS, 1000.0)
    assert [bet.add(damning), bet.add(damning)] == [False, True]


def test_a_loop_is_a_fault_only_if_the_reference_would_not_begin_it():
    def loop(gaps):
        rows = [{0: -0.1 - gap, 1: -0.1 if gap else -5} for gap in gaps]
        return health.check_loop(evidence([0] * len(gaps), rows, rows, temperature=1), LIMITS)

    assert loop([0, 12, 9, 6] + [0] * 20).findings
    assert not loop([0, 2, 1] + [0] * 20).findings


def test_rows_with_more_than_all_the_mass_are_unhealthy():
    assert flags(health, served=Served(0, [1], [5], [{5: 0.0, 6: 0.0}]))
