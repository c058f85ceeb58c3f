"""Each kind of change to a correct reply is caught, in every markup, with the reference's parser or not."""

import json
from dataclasses import replace

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from driftgate.core.checks import delivery, structure, text
from driftgate.core.evidence import Asked, Delivered, Served, Transcript
from driftgate.core.policy import load_policy
from tests.support.calls import MARKUPS, as_json, hermes, qwen3_coder

LIMITS = load_policy("default").text
SERVED = Served(0, [1], [5, 6, 7], [{}, {}, {}])
END = "<|im_end|>"
TYPES = {
    "to": "string",
    "code": "string",
    "amount": "integer",
    "tags": "array",
    "more": "object",
    "now": "boolean",
}
SCHEMA = {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}}
ASKED = Asked(tools={"pay": SCHEMA, "pay_all": SCHEMA, "ping": {}})


def message(calls, content="", reasoning="", finish=None):
    made = tuple((name, each if isinstance(each, str) else json.dumps(each)) for name, each in calls)
    return Delivered(content, reasoning, made, finish or ("tool_calls" if made else "stop"))


def outcome(written, seen, asked=ASKED, served=SERVED, **facts):
    transcript = Transcript(served, asked=asked, delivered=seen, decoded=written + END, **facts)
    results = [check.check(transcript, LIMITS) for check in (text, structure)]
    found = {
        "violation": any(each.findings for each in results),
        "doubt": any(each.doubted for each in results),
        "unverified": any(each.unverified for each in results),
    }
    return next((name for name, so in found.items() if so), "clean")


pieces = st.sampled_from([*"ab \n\t\"'\\{}[]<>=,:é你😀&", "pay", "name", "null", "</b>", "007"])
words = st.lists(pieces, max_size=6).map("".join)
arguments = st.fixed_dictionaries(
    {
        "to": words.map(lambda each: f"  Ann{each} \n"),
        "code": st.integers(1, 9999).map(str),
        "amount": st.integers(-(10**20), 10**20),
        "tags": st.lists(words, max_size=2).map(lambda tags: ["first", *tags, "last"]),
        "more": st.fixed_dictionaries({"name": words, "rate": st.floats(-1e9, 1e9)}),
        "now": st.booleans(),
    }
)


def in_first(change):
    return lambda calls: [(calls[0][0], change(calls[0][1])), *calls[1:]]


def value(key, change):
    return in_first(lambda each: each | {key: change(each[key])})


CHANGES = {
    "another tool": lambda calls: [("pay_all", calls[0][1]), *calls[1:]],
    "a tool that was not offered": lambda calls: [("wipe", calls[0][1]), *calls[1:]],
    "a shortened name": lambda calls: [("pa", calls[0][1]), *calls[1:]],
    "the last call lost": lambda calls: calls[:-1],
    "the first call lost": lambda calls: calls[1:],
    "all calls lost": lambda calls: [],
    "a call repeated": lambda calls: [*calls, calls[-1]],
    "calls reordered": lambda calls: calls[::-1],
    "a number changed": value("amount", lambda each: each + 1),
    "a number cut": value("amount", lambda each: each // 10 if each not in (0, -1) else 5),
    "a number as a string": value("amount", str),
    "a string as a number": value("code", int),
    "a string cut": value("to", lambda each: each[:4]),
    "a string stripped": value("to", str.strip),
    "a string's last line break lost": value("to", lambda each: each[:-1]),
    "a string escaped twice": value("to", lambda each: json.dumps(each)[1:-1]),
    "a boolean flipped": value("now", lambda each: not each),
    "a boolean as a number": value("now", int),
    "a list reordered": value("tags", lambda each: each[::-1]),
    "a list as a string": value("tags", as_json),
    "a nested value changed": value("more", lambda each: each | {"name": each["name"] + "x"}),
    "values swapped": in_first(lambda each: each | {"to": each["code"], "code": each["to"]}),
    "an argument lost": in_first(lambda each: {key: each[key] for key in each if key != "code"}),
    "an argument invented": in_first(lambda each: each | {"fee": 1}),
    "no arguments": in_first(lambda each: {}),
    "invalid JSON": in_first(lambda each: json.dumps(each)[:-1]),
    "JSON with more after it": in_first(lambda each: json.dumps(each) + ', "name": "pay"'),
}


@pytest.mark.slow
@pytest.mark.parametrize("markup", MARKUPS)
@settings(max_examples=15)
@given(first=arguments, second=arguments, thinks=st.booleans())
def test_a_correct_reply_is_clean_and_each_kind_of_change_is_a_violation(markup, first, second, thinks):
    assume(first != second)
    calls = [("pay", first), ("pay", second)]
    thought = "I should pay twice." * (thinks and markup != "harmony")
    written = f"<think>{thought}</think>" * bool(thought) + MARKUPS[markup](calls)
    right = message(calls, reasoning=thought)
    respaced = [(name, json.dumps(dict(reversed(each.items())), indent=1)) for name, each in calls]
    for oracle in (None, right):
        assert outcome(written, message(respaced, " ", thought), expected=oracle) == "clean"
        for kind, change in CHANGES.items():
            wrong = message(change(calls), reasoning=thought)
            assert outcome(written, wrong, expected=oracle) == "violation", kind


@pytest.mark.parametrize("markup", MARKUPS)
def test_a_call_with_no_arguments_is_read_too(markup):
    calls = [("ping", {}), ("pay", {"to": "Ann"})]
    written = MARKUPS[markup](calls)
    assert outcome(written, message(calls)) == outcome(written, message([("ping", ""), calls[1]])) == "clean"
    assert outcome(written, message(calls[1:])) == "violation"


CALL = [("pay", {"to": "Ann", "amount": 7})]
THOUGHT = "<think>Nine crates.</think>"
NEEDS_THE_REFERENCE = {
    "a thought in the content": (
        THOUGHT + "Hi.",
        message([], "Hi.", "Nine crates."),
        message([], THOUGHT + "Hi."),
    ),
    "a thought dropped": (THOUGHT + "Hi.", message([], "Hi.", "Nine crates."), message([], "Hi.")),
    "content as reasoning": ("Hi there.", message([], "Hi there."), message([], "", "Hi there.")),
    "a call as content": (hermes(CALL), message(CALL), message([], hermes(CALL))),
    "markup in the content": (hermes(CALL), message(CALL), message(CALL, "</tool_call>")),
    "text after a call lost": (hermes(CALL) + " Done.", message(CALL, "Done."), message(CALL)),
    "a call that ends with stop": (hermes(CALL), message(CALL), message(CALL, finish="stop")),
    "no call that ends with tool_calls": ("Hi.", message([], "Hi."), message([], "Hi.", finish="tool_calls")),
}


@pytest.mark.parametrize("kind", NEEDS_THE_REFERENCE)
def test_what_some_sound_parsers_do_convicts_only_if_the_reference_does_not(kind):
    written, right, wrong = NEEDS_THE_REFERENCE[kind]
    assert outcome(written, right) == "clean"
    assert outcome(written, wrong) != "violation"
    assert outcome(written, wrong, witness=right) == "violation"
    assert outcome(written, wrong, witness=wrong, reference_does_it_too=True) == "clean"
    if right.parsed:
        assert outcome(written, wrong, expected=right) == "violation"


def test_a_candidate_is_not_blamed_for_the_references_own_parser_fault():
    calls = [("pay", {"to": " Ann "})]
    assert outcome(hermes(calls), message(calls), expected=message([("pay", {"to": "Ann"})])) == "clean"


def test_a_reference_with_no_parser_does_not_convict_a_candidate_that_has_one():
    for markup in ("hermes", "llama3"):
        written = MARKUPS[markup](CALL)
        assert outcome(written, message(CALL), expected=message([], written)) == "clean"


BAD_CALLS = [
    '<tool_call>{"name": "pay", "arguments": {"to": Ann}}</tool_call>',
    '<tool_call>{"name": "pay", "arguments": {"to": "Ann"}</tool_call>',
    hermes([("wipe", {"to": "Ann"})]),
    qwen3_coder([("pay", {"to": "Ann", "code": "1"})]).replace("</parameter>", "", 1),
]


@pytest.mark.parametrize("written", BAD_CALLS)
def test_a_bad_call_may_reach_the_client_as_text_or_mended_but_not_as_something_else(written):
    name = "wipe" if "wipe" in written else "pay"
    assert outcome(written, message([], written)) == "clean"
    assert outcome(written, message([(name, {"to": "Ann"})])) in ("clean", "unverified")
    for wrong in ([(name, {"to": "Bob"})], [(name, {"to": "An"})], [("pay_all", {"to": "Ann"})]):
        assert outcome(written, message(wrong)) == "violation"
    assert outcome(written, message([])) in ("violation", "doubt")


def test_in_an_unknown_markup_names_and_values_must_still_be_whole():
    written = "<tool_call>pay\nto: Ann Lee\namount: 8422\n</tool_call>"
    assert outcome(written, message([("pay", {"to": "Ann Lee", "amount": 8422})])) == "unverified"
    for wrong in ({"to": "Ann Le", "amount": 8422}, {"to": "Ann Lee", "amount": 842}):
        assert outcome(written, message([("pay", wrong)])) == "violation"


@pytest.mark.parametrize("markup", ["hermes", "qwen3_coder", "pythonic"])
def test_a_reply_that_is_cut_anywhere_may_end_in_part_of_a_call_but_not_in_another(markup):
    calls = [("pay", {"to": "Ann"}), ("pay", {"to": "Bobby", "amount": 71})]
    whole = MARKUPS[markup](calls)
    for end in range(whole.index("Bob") + 2, len(whole)):
        written = whole[:end]
        for partial in ("", '{"to": "Bo'):
            assert outcome(written, message([calls[0], ("pay", partial)], finish="length")) == "clean", (
                written
            )
        assert outcome(written, message([], written, finish="length")) == "clean"
        assert outcome(written, message([calls[0], ("pay", '{"to": "Zed')], finish="length")) == "violation"
        assert outcome(written, message([("pay", {"to": "An"}), ("pay", "")], finish="length")) == "violation"


def test_a_parser_may_convert_a_value_only_to_the_type_that_the_schema_asks_for():
    written = hermes([("pay", {"amount": "7", "code": "8"})])
    assert outcome(written, message([("pay", {"amount": 7, "code": "8"})])) == "clean"
    assert outcome(written, message([("pay", {"amount": "7", "code": 8})])) == "violation"


def test_guessed_tokens_never_convict_a_call():
    transcript = Transcript(
        replace(SERVED, complete=False), asked=ASKED, decoded="", guessed=hermes(CALL), witness=message(CALL)
    )
    wrong = replace(transcript, delivered=message([("pay", {"to": "Ann", "amount": 8})]))
    assert structure.check(wrong, LIMITS).doubted
    assert structure.check(replace(transcript, delivered=message(CALL)), LIMITS).passed


@pytest.mark.parametrize("junk", ["{", '{"a":', "pay(", "pay<parameter=a>", '"', "<|a|>", "pay "])
def test_a_long_run_of_unfinished_markup_is_read_to_its_end(junk):
    written = "<tool_call>" + junk * 20_000
    assert delivery.fault_in(
        Transcript(SERVED, asked=ASKED, delivered=message(CALL), decoded=written)
    ).certain
