"""A run follows the fingerprint in vLLM's replies and the version of SGLang's weights."""

import asyncio
from itertools import cycle

import pytest

from tests.doubles import sglang
from tests.support.servers import chat, rewriting, until
from tests.test_upgrade import driftgate, released_verdict, restore

A, B = "vllm-0.32.0-0000000a", "vllm-0.32.0-tp2-0000000b"


def signing(*fingerprints):
    turns = cycle(fingerprints)
    return rewriting(lambda reply: reply.update(system_fingerprint=next(turns)))


async def run_after(proxy, body=None):
    """The proxy's run once a request has been audited, in that run or the one before."""
    recorded = asyncio.Event()
    proxy.auditor.recorder.on_record = lambda record: recorded.set()
    await proxy.post(body or chat(max_tokens=4))
    await until(recorded.is_set)
    await proxy.auditor.recorder.settle()
    return proxy.auditor.verdict()["run"]


@pytest.mark.parametrize("evidence", ["logprobs", "text"])
async def test_another_fingerprint_starts_another_run(start_lab, start_proxy, evidence):
    candidate = await start_lab()
    candidate.tamper = signing(A)
    proxy = await start_proxy(candidate, await start_lab(), evidence=evidence)
    before = proxy.auditor.verdict()["run"]
    record = await proxy.audit(chat(max_tokens=4))
    first = proxy.auditor.verdict()["run"]
    assert (first["id"], first["candidate"]) == (before["id"], f"{before['candidate']} | {A}")
    assert not record.build_changed
    candidate.tamper = signing(B)
    assert (await run_after(proxy))["id"] != first["id"]
    assert len(candidate.generations) == 2


async def test_a_stream_tells_its_fingerprint_too(start_lab, start_proxy):
    proxy = await start_proxy(await start_lab(), await start_lab())
    assert " | vllm-0.32.0-lab-" in (await run_after(proxy, chat(stream=True)))["candidate"]


async def test_two_builds_behind_one_url_settle_on_one_run(start_lab, start_proxy):
    candidate = await start_lab()
    candidate.tamper = signing(A, B)
    proxy = await start_proxy(candidate, await start_lab())
    runs = [await run_after(proxy) for _ in range(7)]
    assert len({run["id"] for run in runs[2:]}) == 1
    assert runs[-1]["candidate"].endswith(f" | {A} + {B}")


async def test_a_proxy_that_has_seen_no_fingerprint_counts_in_the_run_of_its_fleet(start_lab, start_proxy):
    pair = await start_lab(), await start_lab()
    run = await run_after(await start_proxy(*pair))
    pair[0].tamper = signing(None)
    second = await start_proxy(*pair)
    assert not (await second.audit(chat())).build_changed
    assert second.auditor.verdict()["run"] == run


async def test_a_released_run_stays_tripped_takes_on_the_fingerprint_and_ends_at_another(
    start_lab, start_proxy, tmp_path
):
    candidate, reference = await start_lab(weight_bits=3), await start_lab()
    candidate.tamper = signing(A)
    ledger, then = restore("ledger.sql", tmp_path, candidate.url, reference.url), released_verdict("tripped")
    proxy = await start_proxy(candidate, reference, ledger=ledger, run="tripped")
    run = await run_after(proxy)
    assert (run["id"], run["candidate"]) == (then["run"]["id"], f"{then['run']['candidate']} | {A}")
    assert proxy.auditor.recorder.run.tripped
    candidate.tamper = signing(B)
    assert (await run_after(proxy))["id"] != run["id"]
    assert not proxy.auditor.recorder.run.tripped


async def test_swapped_weights_on_sglang_start_another_run(start_engine, start_proxy):
    candidate = await start_engine("sglang")
    proxy = await start_proxy(candidate, await start_engine("vllm"))
    first = await run_after(proxy)
    candidate.engine[sglang.LOADED]["weight_version"] = "step-2"
    await proxy.auditor.candidate.identify()
    await proxy.auditor.recorder.settle()
    assert proxy.auditor.verdict()["run"]["id"] != first["id"]


@pytest.mark.parametrize("build", ["0.32.0-lab", "vllm 0.32.0-lab tiny", f"vllm 0.32.0-lab tiny | {A}"])
async def test_a_waiver_names_a_build_with_or_without_its_detail(
    start_lab, start_proxy, write_policy, tmp_path, build
):
    candidate = await start_lab()
    candidate.tamper = signing(A)
    policy = write_policy(
        f"[[waivers]]\ncheck='kl'\nbuild='{build}'\nreason='new kernel'\nexpires=2999-01-01"
    )
    proxy = await start_proxy(candidate, await start_lab(), policy=policy)
    await run_after(proxy)
    assert proxy.auditor.verdict()["waivers"][0]["state"] == "active"
    page = tmp_path / "report.html"
    await asyncio.to_thread(driftgate, "report", "--ledger", proxy.settings.ledger, "--output", str(page))
    assert ("new kernel" in page.read_text(), "for another build" in page.read_text()) == (True, False)
