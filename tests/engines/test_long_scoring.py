"""A large scoring answer is read from its end, with the same result as reading all of it."""

import json

import pytest

from driftgate.core.wire.jsontext import LARGE_BYTES
from driftgate.engines.vllm.replies import scoring_of

PROMPT, REPLY = list(range(1000, 1600)), list(range(2000, 2010))
AWKWARD = ['},{"1', "},{", '"prompt_logprobs":[', "\\", "}}, {"]


def entry(token, text):
    listed = [token, *range(5, 10)]
    return {each: {"logprob": -token / 1000 - at, "decoded_token": text} for at, each in enumerate(listed)}


def answer(entries, counted=610, separators=(",", ":")):
    usage = counted and {"prompt_tokens": counted}
    body = json.dumps({"choices": [{"prompt_logprobs": entries}], "usage": usage}, separators=separators)
    assert len(body) > LARGE_BYTES
    return body.encode()


def entries(prompt_text="a", reply_text="a"):
    return [
        None,
        *(entry(each, prompt_text) for each in PROMPT[1:]),
        *(entry(each, reply_text) for each in REPLY),
    ]


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")])
@pytest.mark.parametrize("texts", [("a", "a"), ("a", "long " * 200), *((each, each) for each in AWKWARD)])
@pytest.mark.parametrize("counted", [610, None])
def test_the_replys_rows_are_found_whatever_the_tokens_spell(texts, counted, separators):
    scoring = scoring_of(answer(entries(*texts), counted, separators), PROMPT, REPLY)
    assert scoring.fault is None
    assert [row[token] for row, token in zip(scoring.rows, REPLY, strict=True)] == [
        -each / 1000 for each in REPLY
    ]


@pytest.mark.parametrize(
    "body",
    [
        answer(entries()[:-1]),
        answer([*entries(), entry(1, "a")]),
        answer(entries()[50:], counted=560),
        answer(entries()[50:], counted=None),
    ],
    ids=["one short", "one over", "a cut prompt", "a cut prompt and no count"],
)
def test_scores_of_other_tokens_are_the_references_fault(body):
    assert "not aligned" in scoring_of(body, PROMPT, REPLY).fault
