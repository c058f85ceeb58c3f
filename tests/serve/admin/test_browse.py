"""The ledger's runs and audits, as JSON."""

import pytest

from tests.doubles import vllm_apis
from tests.runs.report.pages import clean, store
from tests.support.servers import chat, events

SECRET = "The kraken sleeps at noon."


async def get(proxy, path, **headers):
    async with proxy.client.get(f"{proxy.service.admin_url}/{path}", headers=headers) as reply:
        return reply.status, await reply.json()


async def test_a_complaint_is_traced_by_either_id_and_content_needs_the_token(start_lab, start_proxy):
    labs = await start_lab(kv_bits=3), await start_lab()
    proxy = await start_proxy(*labs, keep_content="all", admin_token="sesame", replica="gpu-1")
    reply = await proxy.post(chat(SECRET, stream=True), headers={"X-Request-Id": "ticket/41"})
    (record,) = await proxy.records(1)
    for path in (f"audits/{record.id[:8]}", "audits/ticket%2F41", f"audits/{events(reply.data)[0]['id']}"):
        status, found = await get(proxy, path)
        assert (status, found["audit"]["id"], found["audit"]["traits"]["replica"]) == (
            200,
            record.id,
            "gpu-1",
        )
        assert ("kraken" in str(found), record.prompt_fingerprint in str(found)) == (False, False)
        assert SECRET in str(await get(proxy, path, Authorization="Bearer sesame"))
    for path in ("audits", "audits?id=ticket/41", "audits?replica=gpu-1&outcome=violation"):
        _, listed = await get(proxy, path, Authorization="Bearer sesame")
        assert [(each["audit"]["id"], each["audit"]["content"]) for each in listed["audits"]] == [
            (record.id, None)
        ]
    await proxy.audit(chat(), headers={"X-Request-Id": "ticket/41"})
    status, both = await get(proxy, "audits/ticket%2F41")
    assert (status, len(both["audits"])) == (409, 2)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/responses", {"input": "Hello", "max_output_tokens": 4}),
        ("/v1/messages", {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}),
    ],
)
async def test_every_apis_reply_has_its_id_kept(start_lab, start_proxy, stack, path, body, stream):
    lab = await start_lab()
    lab.url = await stack.enter_async_context(vllm_apis.serving(lab.url))
    proxy = await start_proxy(lab, lab)
    reply = await proxy.post(body | {"model": "lab", "stream": stream}, path)
    (record,) = await proxy.records(1)
    assert f'"{record.reply_id}"'.encode() in reply.data


async def test_both_lists_are_paged_and_a_run_is_named_by_its_start(start_lab, start_proxy, tmp_path):
    ids = [store(tmp_path / "ledger.db", clean(120 if at == 0 else 1)) for at in range(30)]
    proxy = await start_proxy(await start_lab())

    async def everything(path, key):
        found = []
        while path:
            _, page = await get(proxy, path)
            found, path = found + page[key], page["next"]
        return found

    assert [each["id"] for each in await everything("runs", "runs")] == [
        proxy.auditor.recorder.run.id,
        *ids[::-1],
    ]
    listed = await everything(f"audits?run={ids[0][:7]}&outcome=clean", "audits")
    assert [each["position"] for each in listed] == list(range(120, 0, -1))
    assert (await get(proxy, f"runs/{ids[0][:7]}"))[1]["audits"]["clean"] == 120


async def test_a_bad_query_is_told_what_is_wrong(start_lab, start_proxy):
    proxy = await start_proxy(await start_lab())
    for path, status, words in [
        ("audits?outcome=bad", 400, "violation"),
        ("audits?modle=x", 400, "Did you mean model?"),
        ("audits?before=1e99", 400, "should be a number"),
        ("runs?before=nan", 400, "should be a number"),
        ("audits?run=%00", 404, "no run"),
        ("runs/nonesuch", 404, "no run"),
        ("audits/nonesuch", 404, "Only a sample"),
    ]:
        got, body = await get(proxy, path)
        assert (path, got, words in body["error"]) == (path, status, True)
