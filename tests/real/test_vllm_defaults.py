"""One real vLLM that has default penalties, offers `/render`, and speculates, in both roles."""

import aiohttp
import pytest
from aiohttp import web

from driftgate.core.evidence.penalties import Penalties
from tests.real.traffic import TOKEN_PROMPT, TOPICS
from tests.support.servers import Backend, chat

pytestmark = pytest.mark.vllm

END_TOKEN, RARE_TOKEN = 2, 7000


@pytest.fixture
async def start_against_itself(vllm_penalised, start_proxy, listen):
    async def start(renders=True):
        async def forward(request):
            if request.path.endswith("/render") and not renders:
                return web.Response(status=403)
            sent = {"data": await request.read(), "headers": {"Content-Type": "application/json"}}
            async with aiohttp.request(request.method, vllm_penalised + request.path, **sent) as reply:
                return web.Response(status=reply.status, body=await reply.read())

        app = web.Application()
        app.router.add_route("*", "/{path:.*}", forward)
        options = {"evidence": "ids", "probe": "top-k", "reference_timeout": 600}
        proxy = await start_proxy(Backend(vllm_penalised), Backend(await listen(app)), **options)
        return proxy, await proxy.auditor.reference.require()

    return start


@pytest.mark.parametrize("renders", [True, False])
async def test_default_penalties_are_found_and_are_no_fault(start_against_itself, renders):
    proxy, reference = await start_against_itself(renders)
    for topic in TOPICS[:4]:
        await proxy.post(chat(f"Explain {topic} in a paragraph.", model="smol", max_tokens=48))
    await proxy.auditor.finish(900)
    records = await proxy.records(4)
    print(reference.penalties)
    assert {record.outcome for record in records} == {"clean"}
    assert all("agreement" in record.choices[0].measures for record in records)
    if renders:
        assert reference.penalties == Penalties(presence=1.5, frequency=0.3)
    else:
        assert 1.5 <= reference.penalties.presence <= 2
        assert 0.3 <= reference.penalties.frequency <= 0.6
        assert not reference.penalties.repetition


async def test_a_speculating_server_answers_for_a_token_of_our_choice(start_against_itself):
    _, engine = await start_against_itself()
    assert [await engine.is_end_token("smol", token) for token in (END_TOKEN, RARE_TOKEN)] == [True, False]
    async with engine.probing("smol", 2, exclusive=False) as probe:
        probed = await probe(TOKEN_PROMPT, RARE_TOKEN, [])
    (scored,) = (await engine.score("smol", TOKEN_PROMPT, [RARE_TOKEN], 2)).rows
    assert probed == pytest.approx(scored, abs=1e-3)
    assert engine.identity.detail.startswith("vllm-0.32.0-")
    assert not await engine.defaults.watermarks("smol")
