"""The delivery checks on what parsers really do to a text, and on the same texts damaged."""

import json
import random
from dataclasses import replace

import pytest

from driftgate.core.checks import stop, structure, text
from driftgate.core.checks.delivery import prose
from driftgate.core.checks.markup import grammar_start
from driftgate.core.evidence import Asked, Decoding, Delivered, Served, Transcript
from driftgate.core.policy import load_policy
from driftgate.lab.text import ReplyText

LIMITS = load_policy("default").text
SERVED = Served(0, [1], [5, 6, 7], [{}, {}, {}])
INCOMPLETE = replace(SERVED, complete=False)
TOOLS = Asked(tools={"track": None})
THOUGHT, SAID = "Nine crates make plenty.", "There are many jars here."
ARGUMENTS = '{"parcel": "the long brown box"}'
CALLS = (("track", ARGUMENTS),)
HERMES = f'<tool_call>\n{{"name": "track", "arguments": {ARGUMENTS}}}\n</tool_call>'
END = "<|im_end|>"


def made(decoded, content="", reasoning="", calls=(), finish=None, served=SERVED, **fields):
    finish = finish or ("tool_calls" if calls else "stop")
    return Transcript(
        served, delivered=Delivered(content, reasoning, calls, finish), decoded=decoded, **fields
    )


def outcome(transcript):
    results = [check.check(transcript, LIMITS) for check in (text, structure, stop)]
    if any(each.findings for each in results):
        return "violation"
    return "passed" if results[0].passed and not any(each.doubted for each in results) else "doubt"


HONEST = {
    "tools and no call": made(SAID + END, SAID, asked=TOOLS),
    "schema": made(ARGUMENTS + END, ARGUMENTS, asked=Asked(schema={})),
    "fenced schema": made(f"```json\n{ARGUMENTS}\n```{END}", ARGUMENTS, asked=Asked(schema={})),
    "stop that never occurs": made(SAID + END, SAID, asked=Asked(stops=("zzz",))),
    "stop that occurs": made(SAID + " STOP", SAID + " ", asked=Asked(stops=("STOP",))),
    "stop across a special token": made(SAID + " ST<|x|>OP", SAID, asked=Asked(stops=("STOP",))),
    "stop within markup": made(SAID + " <b>", SAID + " <b", asked=Asked(stops=(">",))),
    "stop token": made(SAID + " end", SAID, asked=Asked(stop_tokens=(7,)), ending=" end"),
    "unknown field": made(SAID + END, SAID, decoding=Decoding(exotic=True)),
    "continued": made(SAID + END, SAID, asked=Asked(prefill="Well,")),
    "continued and repeated": made(SAID + END, "Well, " + SAID, asked=Asked(prefill="Well,")),
    "html": made(f"one <b>two</b> three{END}", "one <b>two</b> three"),
    "comparisons": made(f"if a < b or c > d{END}", "if a < b or c > d"),
    "special token": made(f"one two <|fim_pad|> three four{END}", "one two  three four"),
    "broken bytes": made(f"x \ufffd\ufffd {SAID}{END}", f"x \ufffd {SAID}"),
    "unfinished character": made(f"{SAID} 你\ufffd", SAID, finish="length"),
    "incomplete list": made("There are many", SAID, served=INCOMPLETE),
    "list ends in a stop": made(SAID + " ST", SAID, served=INCOMPLETE, asked=Asked(stops=("STOP",))),
    "held back markup": made(SAID + " <tool_", SAID, finish="length", asked=TOOLS),
    "reasoning": made(f"<think>\n{THOUGHT}\n</think>\n\n{SAID}{END}", SAID, THOUGHT),
    "reasoning opened by the prompt": made(f"{THOUGHT}</think>{SAID}{END}", SAID, THOUGHT),
    "reasoning cut by length": made(f"<think>{THOUGHT}", "", THOUGHT, finish="length"),
    "hidden reasoning": made(f"<think>{THOUGHT}</think>{SAID}{END}", SAID),
    "unparsed reasoning": made(f"<think>{THOUGHT}</think> {SAID}{END}", f"<think>{THOUGHT}</think> {SAID}"),
    "labelled reasoning": made(f"My thoughts: {THOUGHT} Here is my response: {SAID}{END}", SAID, THOUGHT),
    "harmony, commentary dropped": made(
        f"<|channel|>commentary<|message|>{THOUGHT}<|end|><|start|>assistant<|channel|>final<|message|>{SAID}",
        SAID,
    ),
    "gemma": made(f"<|channel>thought\n{THOUGHT}<channel|>{SAID}<turn|>", SAID, THOUGHT),
    "harmony": made(
        f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant<|channel|>final<|message|>"
        f"{SAID}<|return|>",
        SAID,
        THOUGHT,
    ),
    "harmony, hidden": made(
        f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant<|channel|>final<|message|>"
        f"{SAID}<|return|>",
        SAID,
    ),
    "harmony call": made(
        f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant<|channel|>commentary "
        f"to=functions.track <|constrain|>json<|message|>{ARGUMENTS}<|call|>",
        "",
        THOUGHT,
        CALLS,
        asked=TOOLS,
    ),
    "text and a call": made(f"{SAID}\n{HERMES}{END}", SAID, "", CALLS, asked=TOOLS),
    "text dropped after a call": made(f"{SAID}{HERMES} And more.{END}", SAID, "", CALLS, asked=TOOLS),
    "text kept after a call": made(f"{SAID}{HERMES} And more.", f"{SAID} And more.", "", CALLS, asked=TOOLS),
    "reasoning and a call": made(f"<think>{THOUGHT}</think>{HERMES}{END}", "", THOUGHT, CALLS, asked=TOOLS),
    "call cut by length": made(SAID + HERMES[:18], SAID, finish="length", asked=TOOLS),
    "mistral": made(f"{SAID}[TOOL_CALLS]track[ARGS]{ARGUMENTS}</s>", SAID, "", CALLS, asked=TOOLS),
}


def damaged(transcript, damage):
    seen = transcript.delivered
    return replace(
        transcript, delivered=replace(seen, content=damage(seen.content), reasoning=damage(seen.reasoning))
    )


def without_last_space(words):
    return "".join(words.rstrip().rsplit(" ", 1))


@pytest.mark.parametrize("kind", HONEST)
def test_an_honest_delivery_passes_and_a_cut_or_lost_spaces_do_not(kind):
    assert outcome(HONEST[kind]) == "passed"
    for damage in (lambda words: words[:2], lambda words: words.replace(" ", "")):
        assert outcome(damaged(HONEST[kind], damage)) == "violation"


@pytest.mark.parametrize("kind", ["html", "broken bytes", "reasoning", "harmony", "text kept after a call"])
def test_one_lost_space_is_enough(kind):
    assert outcome(damaged(HONEST[kind], without_last_space)) == "violation"


@pytest.mark.parametrize("kind", [kind for kind, each in HONEST.items() if not each.delivered.calls])
def test_a_client_that_left_is_owed_no_more_text_but_what_it_got_must_be_right(kind):
    whole = HONEST[kind].delivered
    for length in range(len(whole.text) + 1):
        content = whole.content[: max(0, length - len(whole.reasoning))]
        seen = Delivered(content, whole.reasoning[:length], (), "length")
        left = replace(HONEST[kind], served=INCOMPLETE, whole=False, delivered=seen)
        assert outcome(left) == "passed", seen
    assert outcome(damaged(left, lambda words: words.replace(" ", ""))) == "violation"


XML = "<tool_call>\n<function=track>\n<parameter=parcel>\n{}\n</parameter>\n</function>\n</tool_call>"
LONG = "the long brown box " * 9


@pytest.mark.parametrize(
    ("decoded", "calls", "expected"),
    [
        (HERMES, CALLS, "passed"),
        (HERMES, (("track", '{"parcel":"the long brown box"}'),), "passed"),
        (HERMES, (("track", '{"parcel": "the longbrown box"}'),), "violation"),
        (HERMES, (("track", '{"parcel": "th'),), "violation"),
        (HERMES, (("track", '{"'),), "violation"),
        (HERMES, (("track", ""),), "violation"),
        ('<tool_call>{"name": "track", "arguments": {}}</tool_call>', (("track", ""),), "passed"),
        (HERMES, (), "violation"),
        (HERMES.replace("track", "trace"), (), "violation"),
        (HERMES.replace('"}', "}"), (), "doubt"),
        (HERMES * 2, CALLS * 2, "passed"),
        (HERMES * 2, CALLS, "violation"),
        (XML.format(LONG), (("track", json.dumps({"parcel": LONG})),), "passed"),
        (XML.format("in the\nthe box"), (("track", json.dumps({"parcel": "in the\nthe box"})),), "passed"),
        (XML.format(LONG), (("track", '{"parcel": "th"}'),), "violation"),
        (f'{{"name": "track", "parameters": {ARGUMENTS}}}', CALLS, "passed"),
        ('[track(parcel="the long brown box")]', CALLS, "passed"),
        (ARGUMENTS, CALLS, "violation"),
    ],
)
def test_calls_may_be_rewritten_but_not_lost(decoded, calls, expected):
    assert outcome(made(decoded + END, calls=calls, asked=TOOLS)) == expected


PAY = '{"to": "Ann", "amount": 8422, "now": true}'
PAY_TOOLS = Asked(tools={"pay": None, "wipe": None})


@pytest.mark.parametrize(
    ("written", "asked"),
    [
        (f'<tool_call>{{"name": "pay", "arguments": {PAY}}}</tool_call>', PAY_TOOLS),
        (f'<tool_call>{{"arguments": {PAY}, "name": "pay"}}</tool_call>', PAY_TOOLS),
        (f'[{{"name": "pay", "parameters": {PAY}}}]', PAY_TOOLS),
        (f"[TOOL_CALLS]pay[ARGS]{PAY}", PAY_TOOLS),
        (f"<|channel|>commentary to=functions.pay <|constrain|>json<|message|>{PAY}", PAY_TOOLS),
        (PAY, replace(PAY_TOOLS, named_tool="pay", must_call=True)),
    ],
)
def test_a_sound_call_must_arrive_with_its_name_and_values(written, asked):
    def got(name, arguments):
        return outcome(made(written + END, calls=((name, arguments),), asked=asked))

    assert got("pay", PAY) == got("pay", '{"now":true,"amount":8422.0,"to":"\\u0041nn"}') == "passed"
    altered = ["{}", PAY.replace("8422", "8423"), PAY.replace("8422", '"8422"'), PAY.replace("true", "1")]
    assert {got("wipe", PAY), *(got("pay", each) for each in altered)} == {"violation"}


def test_json_that_is_only_an_arguments_value_is_no_call():
    value = {"name": "Ann", "parameters": {"a": 1}}
    calls = (("track", json.dumps({"parcel": value})),)
    assert outcome(made(XML.format(json.dumps(value)), calls=calls, asked=TOOLS)) == "passed"
    named = replace(TOOLS, named_tool="track")
    value["name"] = "track"
    assert outcome(made(json.dumps(value), calls=(("track", json.dumps(value)),), asked=named)) == "passed"


def test_a_required_call_must_come_where_the_engine_enforces_it():
    required = replace(TOOLS, must_call=True)
    assert outcome(made(SAID + END, SAID, asked=required, enforces_calls=True)) == "doubt"
    assert outcome(made(SAID + END, SAID, asked=required)) == "passed"
    cut = {"finish": "length", "asked": required, "enforces_calls": True}
    assert outcome(made(SAID, SAID, **cut)) == "doubt"
    for written, content, reasoning in (
        (HERMES[:18], "", ""),
        ('[{"name": "tr', '[{"name": "tr', ""),
        (SAID + HERMES[:18], SAID, ""),
        (f"<think>{THOUGHT}", "", THOUGHT),
    ):
        assert outcome(made(written, content, reasoning, **cut)) == "passed"
    for name, expected in (("track", "passed"), ("pay", "doubt")):
        asked = replace(required, named_tool=name)
        assert outcome(made(HERMES, calls=CALLS, asked=asked, enforces_calls=True)) == expected


def test_tools_do_not_excuse_an_ignored_schema():
    both = replace(TOOLS, schema={"type": "object"})
    assert outcome(made(SAID + END, SAID, asked=both)) == "doubt"
    assert outcome(made(SAID, SAID, finish="length", asked=both)) == "doubt"
    assert outcome(made(ARGUMENTS + END, ARGUMENTS, asked=both)) == "passed"
    assert outcome(made(SAID + HERMES + END, SAID, calls=CALLS, asked=both)) == "passed"


@pytest.mark.parametrize(
    ("decoded", "content", "ending", "expected"),
    [
        ("one.\n", "one.", ".\n", "passed"),
        ("one. two\n", "one. two", "\n", "doubt"),
        ("one. two", "one. two", "", "doubt"),
        ("one." + LONG + "\n", "one." + LONG, "\n", "violation"),
    ],
)
def test_only_the_last_token_excuses_one_of_several_stop_strings(decoded, content, ending, expected):
    assert outcome(made(decoded, content, ending=ending, asked=Asked(stops=("\n", ".")))) == expected


HARMONY = HONEST["harmony"].decoded


@pytest.mark.parametrize(
    ("decoded", "content", "reasoning", "opens_thought", "expected"),
    [
        (SAID + END, "", SAID, False, "doubt"),
        (SAID + END, "", SAID, None, "doubt"),
        (SAID, "", SAID, False, "doubt"),
        (SAID, "jars here.", "There are many", False, "doubt"),
        (SAID, "", SAID[6:], False, "doubt"),
        (f"<think>{THOUGHT}</think>{SAID}{END}", "", THOUGHT + SAID, False, "doubt"),
        (f"{THOUGHT}</think>{SAID}", "", THOUGHT + SAID, True, "doubt"),
        (f"{THOUGHT}</think>{SAID}", THOUGHT, SAID, True, "doubt"),
        (HARMONY, "", THOUGHT + SAID, False, "doubt"),
        (f"<|channel|>final<|message|>{SAID}", "", SAID, False, "doubt"),
        (THOUGHT, "", THOUGHT, True, "passed"),
        (THOUGHT, "", THOUGHT, None, "passed"),
        (THOUGHT + END, "", THOUGHT, True, "passed"),
        (f"{THOUGHT}</thi", "", THOUGHT, True, "passed"),
        (f"{THOUGHT}</think>\n", "", THOUGHT, True, "passed"),
        (f"{THOUGHT}</think>{SAID}{END}", SAID, THOUGHT, True, "passed"),
        (f"<|channel|>analysis<|message|>{THOUGHT}", "", THOUGHT, False, "passed"),
        (f"<|inner_prefix|>{THOUGHT}<|inner_suffix|>{SAID}{END}", SAID, THOUGHT, False, "passed"),
        (f"My thoughts: {THOUGHT}", "", THOUGHT, False, "passed"),
    ],
)
def test_only_a_thought_may_be_given_as_reasoning(decoded, content, reasoning, opens_thought, expected):
    finish = "stop" if decoded.endswith(END) else "length"
    assert outcome(made(decoded, content, reasoning, finish=finish, opens_thought=opens_thought)) == expected


@pytest.mark.parametrize(
    ("decoded", "content", "expected"),
    [
        ("See [1] here.", "See  here.", "doubt"),
        ("See [1] here.", "See [1] here.", "passed"),
        ("<think>See [1].</think>Here.", "Here.", "passed"),
        ("See STOP [1]", "See ", "passed"),
    ],
)
def test_a_marker_of_several_tokens_is_owed_like_any_text(decoded, content, expected):
    fields = {"plain_markers": frozenset({"[1]"}), "asked": Asked(stops=("STOP",))}
    assert outcome(made(decoded, content, **fields)) == expected


def test_the_content_may_keep_reasoning_that_is_also_given_apart():
    written = f"<think>{THOUGHT}</think>{SAID}"
    assert outcome(made(written, written, THOUGHT)) == "passed"
    assert outcome(made(written, written[:-9], THOUGHT)) == "violation"


def test_a_second_call_may_be_dropped_where_the_request_allows_one():
    assert outcome(made(HERMES * 2, calls=CALLS, asked=replace(TOOLS, one_call=True))) == "passed"


def test_guessed_tokens_never_convict_a_text_and_never_clear_a_cut_one():
    def guessed(content):
        return outcome(made("", content, served=INCOMPLETE, guessed="one two three"))

    assert [guessed(each) for each in ("one two three", "one two \n three", "on", "one twothree")] == [
        "passed",
        "passed",
        "doubt",
        "doubt",
    ]


def test_a_stop_string_excuses_broken_json_only_if_it_occurs():
    def cut_json(decoded):
        asked = Asked(stops=("zzz",), schema={"type": "object"})
        return structure.check(made(decoded, '{"a": "', asked=asked, grammar_forbids=True), LIMITS).findings

    assert cut_json('{"a": "' + END)
    assert not cut_json('{"a": "zzz')


@pytest.mark.parametrize(
    ("transcript", "swallowed"),
    [
        (made(SAID + END), True),
        (made(HERMES.replace("track", "trace") + END, asked=TOOLS), True),
        (made("", guessed=SAID, served=INCOMPLETE), True),
        (made(None, served=replace(SERVED, token_ids=[5] * 20)), True),
        (made(None), False),
        (made(END), False),
        (made(" \n" + END), False),
        (made("\ufffd", finish="length"), False),
        (made("STOP", asked=Asked(stops=("STOP",))), False),
        (made("STOP", asked=Asked(stops=(" STOP",))), False),
        (made("<think>" + THOUGHT, finish="length"), False),
        (made(THOUGHT, finish="length", asked=Asked(hides_reasoning=True)), False),
        (made(HERMES[:20], finish="length", asked=TOOLS), False),
        (made('{"name": "tra', finish="length", asked=TOOLS), False),
        (made(SAID, finish="length", served=INCOMPLETE, whole=False), False),
    ],
)
def test_an_empty_reply_is_swallowed_only_if_the_client_was_owed_text(transcript, swallowed):
    assert prose.swallowed(transcript) == swallowed


@pytest.mark.parametrize(
    ("written", "free"),
    [
        (SAID + END, None),
        (f"<think>{THOUGHT}</think>{SAID}{END}", None),
        (SAID + HERMES, SAID),
        (f"<think>{THOUGHT}</think>{HERMES}", f"<think>{THOUGHT}</think>"),
        ('{"response": "Hi"}', ""),
    ],
)
def test_a_grammar_for_optional_calls_leaves_the_text_before_a_call_free(written, free):
    assert grammar_start(written, []) == (None if free is None else len(free))


def test_whatever_an_honest_detokeniser_makes_of_random_tokens_passes():
    rng = random.Random(5)
    words = " the| a|.|'| ,|n't|\n| |<|>|b|/|[|]|{|\"|`|<b>|[0]|x|STOP|é|你|<think>|</think>|<tool_call>"
    pieces = [each.encode() for each in words.split("|")] + [b"\xe4", b"\xbd", b" \xf0\x9f", END.encode()]
    for _ in range(3000):
        stops = tuple(rng.sample(["STOP", "e ", ">", "\n", " a."], rng.randrange(3)))
        reply, tokens, stopped = ReplyText(stops, keep_stop=False), [], None
        while not stopped and len(tokens) < 12:
            tokens.append(rng.choice(pieces))
            stopped = reply.push(b"" if tokens[-1] == END.encode() else tokens[-1], may_stop=True)
        decoded, finish = b"".join(tokens).decode(errors="replace"), "stop" if stopped else "length"
        honest = made(decoded, reply.release(finished=True), finish=finish, asked=Asked(stops=stops))
        assert text.check(honest, LIMITS).passed, (decoded, honest.delivered.content, stops)
