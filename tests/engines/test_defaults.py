"""A server's default settings: penalties, the sampler's, and a watermark."""

import json
from types import SimpleNamespace

import pytest
from aiohttp import web

from driftgate.audit.from_text.retokenize import acquit_other_spellings
from driftgate.audit.references.judge import Judgement
from driftgate.core.evidence import AuditError, Finding, Reason, Served, Unauditable
from driftgate.core.evidence.penalties import Penalties
from driftgate.core.evidence.penalty_bounds import allowed_for
from driftgate.engines import learned
from driftgate.engines.vllm.defaults import RENDER
from driftgate.engines.vllm.watermark import PastDraws
from tests.support.servers import CHAT, COMPLETIONS, Backend, chat

pytestmark = pytest.mark.slow

WATERMARK = 1

PENALTIES = {
    "presence": {"presence_penalty": 1.5},
    "frequency": {"frequency_penalty": 0.6},
    "negative": {"frequency_penalty": -0.5},
    "repetition": {"repetition_penalty": 1.5},
    "all": {"presence_penalty": 1, "frequency_penalty": 0.3, "repetition_penalty": 1.1},
}


def with_defaults(defaults, renders=False):
    """A `tamper` for a server that has these defaults, and perhaps `--enable-scale-out`."""

    async def tamper(request, handler):
        if request.path not in (CHAT, COMPLETIONS, RENDER):
            return await handler(request)
        body = defaults | await request.json()
        if request.path != RENDER:
            request._read_bytes = json.dumps(body).encode()
            return await handler(request)
        if body.get("temperature") == 0:
            body.pop("top_k", None)
        return web.json_response([{"sampling_params": body}]) if renders else web.Response(status=403)

    return tamper


@pytest.fixture
def start_pair(start_engine, start_proxy):
    async def start(ours, theirs, *, renders=False, engine="vllm", faults=None, **options):
        candidate, reference = await start_engine(engine, **faults or {}), await start_engine(engine)
        candidate.tamper, reference.tamper = with_defaults(ours), with_defaults(theirs, renders)
        return await start_proxy(candidate, reference, **options), reference

    return start


async def audits(proxy, count=5, **fields):
    return [await proxy.audit(chat(f"Tell me of sea {n}.", max_tokens=64, **fields)) for n in range(count)]


def checks_failed(records):
    return {finding.check for record in records for finding in record.findings}


@pytest.mark.parametrize("renders", [False, True])
@pytest.mark.parametrize("kind", PENALTIES)
async def test_a_default_penalty_convicts_only_if_the_reference_lacks_it(start_pair, kind, renders):
    shared, _ = await start_pair(PENALTIES[kind], PENALTIES[kind], renders=renders, evidence="ids")
    records = await audits(shared)
    assert {record.outcome for record in records} == {"clean"}
    assert all("agreement" in record.choices[0].measures for record in records)
    alone, _ = await start_pair(PENALTIES[kind], {}, renders=renders, evidence="ids")
    assert checks_failed(await audits(alone)) == {"agreement"}


@pytest.mark.parametrize("renders", [False, True])
@pytest.mark.parametrize("kind", PENALTIES)
async def test_a_shared_penalty_does_not_hide_broken_weights(start_pair, kind, renders):
    same = PENALTIES[kind]
    proxy, _ = await start_pair(same, same, renders=renders, faults={"weight_bits": 3}, evidence="ids")
    assert {record.outcome for record in await audits(proxy, 3)} == {"violation"}


@pytest.mark.parametrize("renders", [False, True])
async def test_a_larger_penalty_than_the_references_convicts(start_pair, renders):
    proxy, _ = await start_pair({"frequency_penalty": 2}, {"frequency_penalty": 0.3}, renders=renders)
    assert checks_failed(await audits(proxy)) == {"agreement"}


async def test_a_request_may_switch_a_shared_penalty_off(start_pair):
    proxy, _ = await start_pair(PENALTIES["presence"], PENALTIES["presence"])
    records = await audits(proxy) + await audits(proxy, presence_penalty=0)
    assert {record.outcome for record in records} == {"clean"}


async def test_a_penalty_that_two_sglang_servers_share_is_allowed_for(start_pair):
    penalty = PENALTIES["presence"]
    shared, _ = await start_pair(penalty, penalty, engine="sglang", evidence="ids")
    assert {record.outcome for record in await audits(shared)} == {"clean"}
    alone, _ = await start_pair(penalty, {}, engine="sglang", evidence="ids")
    assert checks_failed(await audits(alone)) == {"agreement"}


async def test_a_disagreement_is_neither_clean_nor_a_violation_while_the_defaults_cannot_be_asked(start_pair):
    async def render_fails(request, handler):
        return web.Response(status=503) if request.path == RENDER else await handler(request)

    penalty = PENALTIES["frequency"]
    proxy, reference = await start_pair(penalty, penalty)
    working, reference.tamper = reference.tamper, render_fails
    (record,) = await audits(proxy, 1)
    assert (record.reason, record.flagged, record.findings) == ("reference_refused", True, [])
    reference.tamper = working
    assert (await audits(proxy, 1))[0].outcome == "clean"

    broken, reference = await start_pair({}, {}, faults={"weight_bits": 3})
    reference.tamper = render_fails
    assert "kl" in checks_failed(await audits(broken, 1))


@pytest.mark.parametrize(
    ("penalties", "expected"),
    [
        (Penalties(presence=1, frequency=0.5), {1: -0.5, 2: -2.5, 3: -0.5, 4: -4}),
        (Penalties(presence=1, count_prompt=True), {1: -1.5, 2: -1.5, 3: -0.5, 4: -4}),
        (Penalties(repetition=0.05), {1: -4, 2: -4, 3: -0.5, 4: -4}),
        (Penalties(presence=-1), {1: -0.5, 2: -0.5, 3: -0.5, 4: -4}),
        (Penalties(bias={1: -1, 2: 5, 4: 0.5}), {1: -2, 2: -1, 3: -1, 4: -4}),
        (Penalties(min_tokens=3, ends=frozenset({3})), {1: -0.5, 2: -0.5, 3: -4, 4: -4}),
        (Penalties(min_tokens=3, ends=None), {}),
    ],
)
def test_only_tokens_that_a_setting_touches_lose_their_lead(penalties, expected):
    served = Served(0, prompt_ids=[1], token_ids=[2, 2, 4], rows=[])
    assert allowed_for(penalties, served, {2: {1: -0.5, 2: -0.5, 3: -0.5, 4: -4}}) == {2: expected}


@pytest.mark.parametrize(
    ("params", "penalties", "unbounded"),
    [
        ({"presence_penalty": 1.5}, Penalties(presence=1.5, count_prompt=True), False),
        ({"presence_penalty": 1.5, "dry_multiplier": 0.8}, Penalties(), True),
    ],
)
async def test_llamacpp_states_its_penalties(listen, start_proxy, params, penalties, unbounded):
    async def props(request):
        return web.json_response({"default_generation_settings": {"params": params}})

    app = web.Application()
    app.router.add_get("/props", props)
    server = Backend(await listen(app))
    engine = (await start_proxy(server, server, reference_engine="llamacpp")).auditor.reference.engine
    assert (engine.penalties, engine.steers_unboundedly) == (penalties, unbounded)


@pytest.mark.parametrize("temperature", [0.7, 0])
async def test_render_tells_the_samplers_defaults_with_no_trial(start_pair, temperature):
    defaults = {"temperature": temperature, "top_k": 2}
    honest, reference = await start_pair(defaults, defaults, renders=True)
    records = await audits(honest, 2, temperature=1)
    assert all(each.outcome == "clean" and "sampling" in each.choices[0].measures for each in records)
    assert not [call for call in reference.calls("top_k") if "watermarking" not in call][1:]
    lost, _ = await start_pair({}, defaults, renders=True)
    assert checks_failed(await audits(lost, 2, temperature=1)) == {"sampling"}


async def test_one_failure_does_not_leave_the_samplers_defaults_unknown(start_pair):
    async def busy(request, handler):
        return web.Response(status=503) if "ignore_eos" in await request.json() else await handler(request)

    proxy, reference = await start_pair({}, {})
    working, reference.tamper = reference.tamper, busy
    assert (await proxy.audit(chat(temperature=1))).reason == "reference_refused"
    reference.tamper = working
    assert "sampling" in (await proxy.audit(chat(temperature=1))).choices[0].measures


async def test_a_question_that_keeps_failing_is_asked_less_and_less_often(monkeypatch):
    now, asked, fact = 0, [], learned.Learned()
    monkeypatch.setattr(learned, "time", SimpleNamespace(monotonic=lambda: now))

    async def fail():
        asked.append(now)
        raise AuditError(Reason.REFERENCE_TIMEOUT, "no answer")

    while now < 200:
        with pytest.raises(AuditError, match="no answer"):
            await fact.get(fail)
        now += 1
    assert asked == [0, 1, 3, 9, 23, 53, 113, 173]


async def test_an_honest_pair_that_watermarks_does_not_fail_sampling(start_lab, start_proxy):
    proxy = await start_proxy(
        await start_lab(watermark_key=WATERMARK), await start_lab(watermark_key=WATERMARK)
    )
    for seed in range(25):
        await proxy.audit(chat(temperature=1, seed=seed, max_tokens=6))
    assert proxy.auditor.verdict()["verdict"] != "fail"


def test_a_watermarked_draw_is_new_only_after_a_token_that_none_has_followed():
    draws = PastDraws()
    assert draws.repeated([7, 8, 7, 9]) == {0, 3}
    assert draws.repeated([9, 8, 5]) == {0, 2}


async def test_a_shared_penalty_does_not_convict_from_text_alone(start_pair):
    penalty = PENALTIES["frequency"]
    proxy, _ = await start_pair(penalty, penalty, renders=True, evidence="text")
    assert checks_failed(await audits(proxy, 25)) == set()


async def test_a_gap_that_a_penalty_explains_does_not_end_the_search_for_another_spelling():
    texts = {1: " the", 2: " a", 3: " seaside", 4: " sea"}

    async def pieces(tokens):
        return [texts[token] for token in tokens]

    async def piece(token):
        return texts[token]

    judgement = Judgement(rows={0: {1: -0.1, 2: -2}, 1: {4: -0.1, 3: -5}})
    judgement.confirmed = [Finding("agreement", "gap", 1, 4.9, 0.75, (1,))]
    session = SimpleNamespace(text_tokenizer=SimpleNamespace(pieces=pieces, piece=piece))
    with pytest.raises(Unauditable, match="other tokens"):
        await acquit_other_spellings(Served(0, [1], [2, 3], [{}, {}]), judgement, session)
