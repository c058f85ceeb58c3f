"""Telling builds apart by a fingerprint or a version of the weights, and models by their names."""

from dataclasses import replace
from itertools import groupby

import pytest

from driftgate.audit.calls.session import model_there
from driftgate.core.apis.request import GenerationRequest
from driftgate.core.evidence import Binding
from driftgate.core.policy import load_policy
from driftgate.engines.vllm.fingerprints import PATIENCE, AnsweringBuilds
from driftgate.runs.ledger import Ledger
from tests.doubles import sglang
from tests.support.servers import CHAT, chat, events

OLD = Binding("serve", "", load_policy("default").hash, "http://c", "http://r", "vllm 1 m", "vllm 1 m")


def detailed(detail):
    return replace(OLD, candidate=f"vllm 1 m | {detail}")


def test_a_run_with_no_detail_takes_on_the_first_and_ends_at_another(tmp_path):
    ledger, policy = Ledger(str(tmp_path / "ledger.db")), load_policy("default")
    old, _ = ledger.append(replace(ledger.open_run(OLD, policy, resume=True), tripped=1.0), [])
    resumed = ledger.open_run(detailed("a"), policy, resume=True)
    assert (resumed.id, resumed.tripped, resumed.binding) == (old.id, 1.0, detailed("a"))
    ledger.append(resumed, [])
    assert ledger.open_run(OLD, policy, resume=True).binding == detailed("a")
    assert ledger.open_run(detailed("b"), policy, resume=True).id != old.id
    ledger.close()


@pytest.mark.parametrize(
    ("stored", "now", "tripped", "same"),
    [
        ("a + b", "a", True, True),
        ("a", "a + b", True, True),
        ("a + b", "c", True, False),
        ("a + b", "a", False, False),
        ("a", "ab", False, False),
    ],
)
def test_only_a_tripped_run_goes_on_while_some_of_its_builds_answer(stored, now, tripped, same):
    assert detailed(stored).merged(detailed(now), tripped) == (detailed(stored) if same else None)


def test_a_detail_does_not_make_two_versions_one_build():
    assert detailed("a").merged(replace(OLD, candidate="vllm 2 m | a"), True) is None
    assert OLD.merged(replace(OLD, candidate="vllm 1 m2")) is None


def changes(replies):
    return [detail for detail, _ in groupby(map(AnsweringBuilds().note, replies))]


def test_builds_that_share_a_url_are_named_together_until_one_is_gone():
    assert changes("aaabbb") == ["a", "b"]
    assert changes("ab" * 500) == ["a", "b", "a + b"]
    assert changes("abab" + "b" * PATIENCE) == ["a", "b", "a + b", "b"]


def test_a_build_that_answers_rarely_does_not_keep_changing_the_run():
    assert changes(("a" + "b" * 3 * PATIENCE) * 50) == ["a", "b", "a + b", "b", "a + b", "b", "a + b"]


async def test_a_vllm_reference_tells_its_fingerprint_with_its_scores(start_lab, start_proxy):
    proxy = await start_proxy(await start_lab(), await start_lab())
    engine = proxy.auditor.reference.engine
    name = str(engine.identity)
    await proxy.audit(chat())
    await proxy.auditor.reference.identify()
    assert proxy.auditor.reference.engine is engine
    assert (str(engine.identity), engine.identity.version) == (name, "0.32.0-lab")
    assert engine.identity.in_full.startswith(f"{name} | vllm-0.32.0-lab-")


@pytest.mark.parametrize("chosen", ["pod-7", "vllm-0.32.0-nohash", "vllm-1 | x-0123abcd", 7, None])
async def test_a_fingerprint_that_vllm_did_not_compute_is_ignored(start_lab, start_proxy, chosen):
    engine = (await start_proxy(await start_lab())).auditor.candidate.engine
    engine.note_build([{"system_fingerprint": chosen}])
    assert engine.identity.detail == ""


async def test_only_a_second_fingerprint_is_another_build(start_lab, start_proxy):
    server, calls = (await start_proxy(await start_lab())).auditor.candidate, []
    server.on_detail, server.on_change = (lambda: calls.append("detail")), lambda: calls.append("change")
    for digit in "aab":
        server.engine.note_build([{"system_fingerprint": f"vllm-1-{digit * 8}"}])
    assert calls == ["detail", "change"]


async def test_sglang_tells_of_swapped_weights(start_engine, start_proxy):
    backend = await start_engine("sglang")
    server = (await start_proxy(backend)).auditor.candidate
    before = server.engine.identity
    backend.engine[sglang.LOADED]["weight_version"] = "step-2"
    await server.identify()
    assert str(server.engine.identity) == str(before)
    assert server.engine.identity.in_full == before.in_full.replace("default", "step-2") != before.in_full


@pytest.mark.parametrize(("served", "asked"), [("s3://models/lab", "s3://models/lab"), ("lab", "qwen3:8b")])
async def test_a_colon_names_no_adapter_on_an_sglang_that_has_none(start_engine, start_proxy, served, asked):
    proxy = await start_proxy(await start_engine("sglang", served_name=served), await start_engine("vllm"))
    record = await proxy.audit(chat(model=asked))
    assert (record.outcome, record.traits.model) == ("clean", served)


async def test_an_adapter_that_sglang_does_not_list_yet_is_not_taken_for_the_base(start_engine, start_proxy):
    engine = (await start_proxy(await start_engine("sglang", adapter="tuned"))).auditor.candidate.engine
    assert engine.dialect.served_model("lab:new") == "new"


async def test_a_model_may_be_mapped_to_sglangs_own_name_for_an_adapter(start_engine, start_proxy):
    pair = await start_engine("vllm", adapter="tuned"), await start_engine("sglang", adapter="tuned")
    proxy = await start_proxy(*pair, model_map={"tuned": "lab:tuned"})
    assert (await proxy.audit(chat(model="tuned"))).outcome == "clean"


async def test_ids_that_a_header_asks_sglang_for_are_not_hidden(start_engine, start_proxy):
    backend = await start_engine("sglang")
    proxy = await start_proxy(backend)
    engine, headers = proxy.auditor.candidate.engine, {"x-sglext-return-output-ids": "1"}
    assert engine.dialect.fields_in_headers({"x-sglext-return-input-ids": "0", "accept": "1"}) == {}
    body = chat(stream=True) | engine.dialect.fields_in_headers(headers)
    observation = engine.dialect.observe(GenerationRequest("chat", body))
    async with proxy.client.post(backend.url + CHAT, json=body | observation.fields) as reply:
        shown = [chunk for chunk in events(await reply.read()) if observation.hide(chunk)]
    assert [list(chunk["sglext"]) for chunk in shown if "sglext" in chunk] == [["output_ids"]]


async def test_ollamas_implicit_tag_is_resolved(start_engine, start_proxy):
    tagged = {"served_name": "lab:latest", "adapter": "other:7b"}
    ollama, vllm = await start_engine("ollama", **tagged), await start_engine("vllm", adapter="other")
    for pair, model in (
        ((ollama, ollama), "lab:latest"),
        ((ollama, vllm), "lab:latest"),
        ((vllm, ollama), "lab"),
    ):
        record = await (await start_proxy(*pair)).audit(chat(model="lab"))
        assert (record.outcome, record.traits.model) == ("clean", model)


def test_a_model_map_may_leave_out_the_implicit_tag():
    assert model_there("a:latest", ("a:latest", "b"), ("x", "y"), {"a": "y"}, "reference") == "y"
    assert model_there("a", ("a", "b"), ("a:latest", "a"), {}, "reference") == "a"
