"""The audit's fields cost at most a few clients an error."""

import math

import pytest
from aiohttp import web

from driftgate.audit.collecting.step_down import RETRY_SECONDS, StepDown
from driftgate.core.evidence import Record, Traits
from tests.support.servers import chat, open_stream

TOOLS = [{"type": "function", "function": {"name": "f"}}]


def minding(field, status, in_stream=False, when=lambda body: True):
    async def tamper(request, handler):
        body = await request.json()
        if field not in body or not when(body):
            return await handler(request)
        if not (in_stream and body.get("stream")):
            return web.json_response({"error": {"code": status}}, status=status)
        response = await open_stream(request)
        await response.write(b'data: {"error": {"code": %d}}\n\n' % status)
        return response

    return tamper


async def errors_among(proxy, count):
    shapes = [{}, {"stream": True}, {"tools": TOOLS}, {"tools": TOOLS, "stream": True}]
    replies = [await proxy.post(chat(f"Question {n}", max_tokens=4, **shapes[n % 4])) for n in range(count)]
    return sum(b'"error"' in reply.data for reply in replies), await proxy.records(count)


@pytest.mark.parametrize("in_stream", [False, True])
@pytest.mark.parametrize("field", ["logprobs", "return_token_ids"])
async def test_three_errors_at_most_reach_clients_and_the_verdict_says_why(
    start_lab, start_proxy, field, in_stream
):
    candidate = await start_lab()
    candidate.tamper = minding(field, 500, in_stream)
    proxy = await start_proxy(candidate, await start_lab())
    errors, records = await errors_among(proxy, 24)
    assert (1 <= errors <= 3, {each.evidence for each in records[4:]}) == (True, {"text"})
    assert "clean" in {each.outcome for each in records}
    assert "evidence is stepped down to text" in proxy.auditor.verdict()["blind_spots"][0]


async def test_requests_on_which_the_fields_work_keep_them(start_lab, start_proxy):
    candidate = await start_lab()
    candidate.tamper = minding("logprobs", 500, when=lambda body: body.get("stream") and "tools" in body)
    errors, records = await errors_among(await start_proxy(candidate, await start_lab()), 24)
    edited = {
        (each.traits.streamed, each.traits.tools) for each in records[16:] if each.evidence == "logprobs"
    }
    assert (errors <= 3, edited) == (True, {(False, False), (True, False), (False, True)})


@pytest.mark.parametrize(("field", "level"), [("logprobs", "ids"), ("return_token_ids", "text")])
async def test_repeated_refusals_lower_the_evidence_one_level_at_a_time(start_lab, start_proxy, field, level):
    candidate = await start_lab()
    candidate.tamper = minding(field, 400)
    proxy = await start_proxy(candidate, await start_lab())
    for number in range(8):
        record = await proxy.audit(chat(f"Question {number}", max_tokens=4))
        await proxy.service.proxy.audit_server.sync()
    assert (record.evidence, record.outcome) == (level, "clean")
    assert f"stepped down to {level} for chat requests" in proxy.auditor.verdict()["stepped_down"][0]


async def test_bad_requests_and_an_overloaded_candidate_lower_nothing(start_lab, start_proxy):
    candidate = await start_lab()
    candidate.tamper = minding("user", 503)
    proxy = await start_proxy(candidate, await start_lab())
    for odd in [{"max_tokens": -1}] * 4 + [{"user": "u"}] * 4:
        await proxy.audit(chat(**odd))
    assert (await proxy.audit(chat())).evidence == "logprobs"


async def test_failures_among_successes_step_down_only_the_requests_that_fail(start_lab, start_proxy):
    candidate = await start_lab()
    candidate.tamper = minding("logprobs", 500, when=lambda body: "stop" in body)
    proxy = await start_proxy(candidate, await start_lab())
    replies = [
        await proxy.post(chat(max_tokens=2, stop="zz") if n % 2 else chat(max_tokens=2)) for n in range(20)
    ]
    assert 1 <= sum(reply.status == 500 for reply in replies) <= 3
    assert {each.evidence for each in await proxy.records(20) if not each.traits.options} == {"logprobs"}


def failing(step_down, times, evidence="logprobs", now=0, reason="candidate_error", arrived=math.inf):
    for _ in range(times):
        step_down.ended(Record("error", reason, evidence=evidence, time=arrived), now)


def answering(step_down, times):
    for _ in range(times):
        step_down.answered(Record())


def level(step_down, now=0):
    return step_down.allowance(now).level(Traits(), "logprobs")


@pytest.mark.parametrize("reason", ["candidate_error", "candidate_broke_off", "candidate_stalled"])
def test_fields_that_fail_only_now_and_then_are_dropped_after_three_times(reason):
    step_down, levels = StepDown(), []
    for _ in range(3):
        answering(step_down, 4)
        failing(step_down, 1, reason=reason)
        levels.append(level(step_down))
    assert levels == ["logprobs", "logprobs", "text"]


def test_errors_that_do_not_come_from_the_fields_do_not_weaken_the_audit():
    step_down = StepDown()
    for _ in range(10):
        answering(step_down, 10)
        failing(step_down, 2)
    answering(step_down, 10)
    failing(step_down, 20, now=5, arrived=4)  # one crash
    assert level(step_down) == "logprobs"
    failing(step_down, 2)
    assert level(step_down) == "text"
    failing(step_down, 2, evidence="text")
    assert level(step_down) == "logprobs"


def test_the_fields_get_one_more_try_after_a_wait_that_doubles():
    step_down = StepDown()
    failing(step_down, 3)
    assert [level(step_down, now) for now in (RETRY_SECONDS - 1, RETRY_SECONDS)] == ["text", "logprobs"]
    failing(step_down, 1, now=RETRY_SECONDS)
    assert [level(step_down, now) for now in (3 * RETRY_SECONDS - 1, 3 * RETRY_SECONDS)] == [
        "text",
        "logprobs",
    ]
