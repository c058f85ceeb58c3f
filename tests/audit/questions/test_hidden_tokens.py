"""A stream that hides the tokens of its markup, as llama.cpp's does, rebuilt with the lab as reference."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from driftgate.audit.questions import transcribe
from driftgate.audit.questions.hidden_tokens import with_hidden_tokens
from driftgate.core.apis.asked import asked
from driftgate.core.apis.request import GenerationRequest
from driftgate.core.checks import structure, text
from driftgate.core.evidence import Cost, Transcript
from driftgate.core.policy import load_policy
from driftgate.core.wire.reply import delivered, parts_by_choice
from tests.support.calls import hermes, reciting

CALL = [("pay", {"to": "Ann", "amount": 8422})]
LIMITS = load_policy("default").text


@pytest.fixture
async def rebuilt(start_lab, start_proxy):
    lab = await start_lab()
    session = await (await start_proxy(lab, await start_lab())).auditor.shared_reference.session(
        ("lab",), "lab", Cost()
    )

    async def markup_of(request, calls):
        written = (
            f'<tool_call>\n{{"name": "{name}", "arguments": {each}}}\n</tool_call>' for name, each in calls
        )
        return "\n".join(written) + "<|im_end|>\n"

    async def run(written, shown, change=lambda seen: seen, greedy=True, **fields):
        """Only the first token, and those at the positions in `shown`, are reported."""
        request = GenerationRequest("chat", reciting(written, **fields))
        answer = await session.engine.connection.call("/v1/chat/completions", request.body)
        true = (await session.engine.ask(request)).choices[0]
        later = {at % len(true.rows): (true.token_ids[at], true.rows[at]) for at in shown}
        served = replace(true.first(1), after_gap=later, dropped=len(later), generated=len(true.token_ids))
        seen = change(delivered(parts_by_choice([answer]))[0])
        transcript = Transcript(served, replace(request.decoding, greedy=greedy), asked(request), seen)
        transcript = await with_hidden_tokens(
            transcript, request, SimpleNamespace(markup_of=markup_of), session
        )
        transcript = await transcribe.with_text(transcript, session)
        results = [check.check(transcript, LIMITS) for check in (text, structure)]
        assert not any(each.findings for each in results)
        state = "doubt" if any(each.doubted for each in results) else "unverified" * results[1].unverified
        return transcript.served, true.token_ids[:-1], state

    return run


@pytest.mark.parametrize(("greedy", "expected"), [(True, ""), (False, "unverified")])
async def test_a_hidden_call_is_rebuilt_as_a_guess(rebuilt, greedy, expected):
    served, true, state = await rebuilt(hermes(CALL), [-2], greedy=greedy)
    assert (served.token_ids, served.guessed_from, served.dropped, state) == (true, 1, 0, expected)


def with_amount(amount):
    return lambda seen: replace(seen, calls=(("pay", seen.calls[0][1].replace("8422", amount)),))


@pytest.mark.parametrize("amount", ["8423", "84"])
async def test_a_changed_call_in_a_greedy_stream_is_in_doubt(rebuilt, amount):
    assert (await rebuilt(hermes(CALL), [-2], with_amount(amount)))[2] == "doubt"


async def test_a_lost_call_leaves_a_sampled_stream_unfilled_and_so_not_clean(rebuilt):
    served, _, _ = await rebuilt(hermes(CALL * 2), [-2], with_amount("8422"), greedy=False)
    assert (len(served.token_ids), served.dropped) == (1, 1)


async def test_markup_that_the_reference_is_sure_of_leaves_the_rest_able_to_convict(rebuilt):
    served, true, state = await rebuilt("<think> the sea</think> a boat", [6, 7, -3, -2], tools=None)
    assert (served.token_ids, served.guessed_from, state) == (true, None, "")
