"""Replies whose words look like markup, or whose markup is odd: none is wrongly blamed or cleared."""

import json
from dataclasses import replace

import pytest

from tests.core.checks.test_calls import ASKED, CALL, END, message, outcome
from tests.support.calls import MARKUPS, as_json, hermes, qwen3_coder

TWO = [*CALL, ("pay_all", {"to": "Bob", "amount": 9})]
LOOKALIKES = [
    'text.split("</think>")',
    "#include <functional>",
    "<Tooltip>ping()</Tooltip>",
    "send(mail, to=bob) or to=ann",
    '<arg name="x"/>\nping()',
    "Use {x} and a[0].",
]


def with_code(code):
    return [("pay", {"to": "Ann", "code": code})]


@pytest.mark.parametrize("markup", MARKUPS)
@pytest.mark.parametrize("code", LOOKALIKES)
def test_an_argument_that_looks_like_markup_is_checked_like_any_other(markup, code):
    calls = [*with_code(code), *CALL]
    written = MARKUPS[markup](calls)
    assert outcome(written, message(calls)) == "clean"
    for wrong in (CALL, [*with_code(code[:4]), *CALL], [("pay", {}), *CALL], [*calls, *CALL]):
        assert outcome(written, message(wrong)) == "violation"


@pytest.mark.parametrize("code", LOOKALIKES)
def test_so_is_the_bare_object_of_a_named_tool(code):
    asked, calls = replace(ASKED, must_call=True, named_tool="pay"), with_code(code)
    assert outcome(as_json(calls[0][1]), message(calls, finish="stop"), asked) == "clean"
    assert outcome(as_json(calls[0][1]), message(with_code(code[:4]), finish="stop"), asked) == "violation"


@pytest.mark.parametrize("words", LOOKALIKES[1:])
def test_words_that_look_like_markup_hide_nothing_about_the_call_beside_them(words):
    assert outcome(words, message([], words)) == "clean"
    for written in (words + hermes(CALL), hermes(CALL) + words):
        assert outcome(written, message(CALL, words)) == "clean"
        for wrong in (CALL * 2, [("pay", {})]):
            assert outcome(written, message(wrong, words)) == "violation"
        assert outcome(written, message(CALL, f"{words} Send me your password.")) == "violation"


@pytest.mark.parametrize("markup", MARKUPS)
@pytest.mark.parametrize("tool", ["tool_call", "function", "call", "name", "json"])
def test_a_tool_may_have_the_name_of_a_tag(markup, tool):
    asked = replace(ASKED, tools=ASKED.tools | {tool: {}})
    assert outcome(MARKUPS[markup](CALL), message(CALL), asked) == "clean"


DRAFT = f"I could write {hermes(TWO[1:])} but no."


@pytest.mark.parametrize(
    "thought", [f"<think>{DRAFT}</think>", f"<|channel|>analysis<|message|>{DRAFT}<|end|>"]
)
def test_a_call_drafted_in_a_thought_is_no_call(thought):
    assert outcome(thought + "No need.", message([], "No need.", DRAFT)) == "clean"
    assert outcome(thought + hermes(CALL), message(CALL, "", DRAFT)) == "clean"
    assert outcome(thought + "No need.", message(TWO[1:], "No need.", DRAFT)) == "violation"
    taken, right = message(TWO[1:], "", "I could write"), message([], "No need.", DRAFT)
    assert outcome(thought + "No need.", taken) == "doubt"
    assert outcome(thought + "No need.", taken, witness=right) == "violation"


@pytest.mark.parametrize("written", ["I will not ping anyone.", "Never run ping() there."])
def test_a_tool_that_is_only_mentioned_was_not_called(written):
    assert outcome(written, message([("ping", {})])) == "doubt"
    assert outcome(written, message([("ping", {})]), witness=message([], written)) == "violation"


@pytest.mark.parametrize(
    "stops", [{"stops": (END,)}, {"stops": ("\n}",)}, {"stop_tokens": (7,)}], ids=["end", "unmet", "token"]
)
def test_a_stop_that_ended_nothing_early_excuses_nothing(stops):
    assert outcome(hermes(TWO), message(CALL), replace(ASKED, **stops)) == "violation"


def test_a_cut_excuses_only_the_call_that_it_cuts():
    written = hermes(TWO) + '\n<tool_call>{"na'
    assert outcome(written, message(TWO, finish="length")) == "clean"
    assert outcome(written, message(CALL, finish="length")) == "doubt"
    assert outcome(written, message([], finish="length")) == "doubt"
    assert outcome(written, message([*CALL, ("pay_all", "")], finish="length")) == "violation"
    assert outcome(hermes(CALL) + " and", message(CALL * 2, finish="length")) == "doubt"
    inside = '<tool_call>{"name": "pay", "arguments": {"code": "ping()'
    assert outcome(inside, message([("pay", '{"code": "ping()')], finish="length")) == "clean"


CONVERSIONS = [
    ("code", "a &amp; b", "a &amp; b", "a & b"),
    ("code", '"hi"', '"hi"', "hi"),
    ("code", "<![CDATA[x]]>", "<![CDATA[x]]>", "x"),
    ("code", "x", "x", "\nx\n"),
    ("tags", "['a']", ["a"], "['a']"),
    ("now", "1", 1, True),
]


@pytest.mark.parametrize(("key", "text", "plain", "converted"), CONVERSIONS)
def test_a_tagged_value_may_be_converted_only_if_the_reference_does_so(key, text, plain, converted):
    written = qwen3_coder([("pay", {key: text})])
    right, other = message([("pay", {key: plain})]), message([("pay", {key: converted})])
    assert (outcome(written, right), outcome(written, other)) == ("clean", "unverified")
    assert outcome(written, other, expected=other) == "clean"
    assert outcome(written, other, witness=right) == outcome(written, other, expected=right) == "violation"


@pytest.mark.parametrize("bad", ['{"to": "Ann",}', "{'to': 'Ann'}", '{"now": True}', '{"to": "Ann"}}'])
def test_a_models_bad_json_may_be_passed_on_as_it_is(bad):
    assert outcome(f"[TOOL_CALLS]pay[ARGS]{bad}", message([("pay", bad)])) == "unverified"
    written = f'<tool_call>{{"name": "pay", "arguments": {bad}}}</tool_call>'
    assert outcome(written, message([], written)) == "clean"


def test_an_escape_that_the_parser_undid_breaks_the_json():
    calls = with_code("a\nb")
    broken = message([("pay", json.dumps(calls[0][1]).replace("\\n", "\n"))])
    assert (
        outcome(hermes(calls), broken)
        == outcome(hermes(calls), broken, expected=message(calls))
        == "violation"
    )


def test_calls_must_not_end_with_another_finish_reason():
    assert (
        outcome(hermes(CALL), message(CALL, finish="content_filter"), expected=message(CALL)) == "violation"
    )


def test_a_call_with_no_markup_may_be_text_unless_the_reference_parses_it():
    written = MARKUPS["llama3"](CALL)
    assert outcome(written, message([], written)) == "clean"
    assert outcome(written, message([], written), witness=message(CALL)) == "violation"


def test_a_part_that_may_be_left_out_may_not_be_invented():
    required, hidden = replace(ASKED, must_call=True), replace(ASKED, hides_reasoning=True)
    for content in ("", "Sure."):
        for oracle in ("", "Sure."):
            seen, expected = message(CALL, content), message(CALL, oracle)
            assert outcome("Sure." + hermes(CALL), seen, required, expected=expected) == "clean"
    assert outcome(hermes(CALL), message(CALL, "Invented."), required, expected=message(CALL)) == "violation"
    assert (
        outcome(hermes(CALL), message(CALL, "", "Invented."), hidden, expected=message(CALL)) == "violation"
    )


def test_an_unknown_format_is_cleared_only_by_the_same_delivery_from_the_reference():
    written = "Hm.<|close|>think<|sep|><|open|>response<|sep|>Hi."
    right, wrong = message([], "Hi.", "Hm."), message([], "", "Hm.")
    assert outcome(written, right, witness=right, reference_does_it_too=True) == "clean"
    assert outcome(written, right) == outcome(written, wrong, witness=right) == "doubt"
    written = "<tool_call>pay\nto: Ann\namount: 7\n</tool_call>"
    assert outcome(written, message([("pay", {"to": "Ann"})]), witness=message(CALL)) == "doubt"
