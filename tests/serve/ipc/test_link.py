"""The link between a relay and the auditor, when either side goes wrong."""

import asyncio
import socket

import pytest
import uvloop

from driftgate.serve.ipc import AuditClient, AuditServer
from driftgate.serve.ipc.channel import Channel
from tests.support.servers import chat, until


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_what_a_peer_sent_before_it_ended_is_heard_though_a_write_to_it_fails(run):
    async def heard():
        ours, theirs = [await Channel.on(end) for end in socket.socketpair()]
        for number in range(3):
            theirs.send(number, [b"a", b"bc"])
        ours.send("unread", [bytes(8 << 20)])
        await theirs.close(30)
        ours.send("too late")
        await asyncio.sleep(0.05)
        messages = [each async for each in ours.messages()]
        await ours.close()
        return messages

    assert run(heard()) == [(number, [b"a", b"bc"]) for number in range(3)]


@pytest.mark.parametrize("side", [AuditClient, AuditServer])
async def test_a_bug_at_either_end_costs_one_audit_and_not_the_link(
    start_lab, start_proxy, monkeypatch, side
):
    proxy = await start_proxy(await start_lab(), await start_lab(), mode="block", on_unfinished="reject")
    server, hear = proxy.service.proxy.audit_server, side._handle
    (first_link,) = server._links

    def buggy(self, *arguments):
        if any(type(each).__name__ in ("Opened", "Judged") for each in arguments):
            monkeypatch.setattr(side, "_handle", hear)
            raise RuntimeError
        hear(self, *arguments)

    monkeypatch.setattr(side, "_handle", buggy)
    assert (await proxy.post(chat("one"))).status == 503
    await proxy.records(1)
    await until(lambda: server.relays and first_link not in server._links)
    assert (await proxy.post(chat("two"))).status == 200
    _, second = await proxy.records(2)
    await server.sync()
    assert (second.outcome, proxy.service.proxy.verdict()["queue"]["bytes"]) == ("clean", 0)


async def test_a_long_stream_is_handed_over_in_parts_and_audited_whole(start_lab, start_proxy, monkeypatch):
    monkeypatch.setattr("driftgate.audit.collecting.collector._PAYLOADS_AT_ONCE", 4)
    proxy = await start_proxy(await start_lab(), await start_lab())
    record = await proxy.audit(chat(stream=True, max_tokens=21, ignore_eos=True))
    assert (record.outcome, record.choices[0].checked) == ("clean", 21)
