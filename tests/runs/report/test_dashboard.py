import json
import re
import subprocess
import threading
import urllib.error
import urllib.request
from base64 import b64encode
from contextlib import suppress

import pytest

from driftgate.runs.ledger import LedgerError, search
from tests.runs.report.pages import audit, content, report, section, store
from tests.support.process import DRIFTGATE, lab, serve
from tests.support.servers import CHAT, chat

pytestmark = pytest.mark.slow

SECRET = "The kraken sleeps at noon."


@pytest.fixture
def caught(start_lab, start_proxy):
    """Starts a proxy, and has it keep one violation."""

    async def start(**options):
        proxy = await start_proxy(
            await start_lab(kv_bits=3), await start_lab(), keep_content="violations", **options
        )
        assert (await proxy.audit(chat(SECRET))).outcome == "violation"
        return proxy

    return start


async def get(proxy, path="/", **headers):
    async with proxy.client.get(
        proxy.service.admin_url + path, headers=headers, allow_redirects=False
    ) as reply:
        reply.page = await reply.text()
        return reply


def basic(password):
    return "Basic " + b64encode(f"me:{password}".encode()).decode()


async def test_an_empty_run_with_a_dead_reference_has_a_page_that_cannot_be_framed(start_lab, start_proxy):
    reply = await get(await start_proxy(await start_lab()))
    assert section(reply.page, "verdict").startswith("? Undecided")
    assert "Now ✕" in section(reply.page, "reference")
    rules = reply.headers["Content-Security-Policy"]
    assert ("default-src 'none'" in rules, "frame-ancestors 'none'" in rules) == (True, True)
    assert "unsafe" not in rules


async def test_with_a_token_content_needs_it_and_the_link_asks_for_it(caught):
    proxy = await caught(admin_token="sesame")
    assert SECRET in (await get(proxy, Authorization=basic("sesame"))).page
    for headers in ({}, {"Authorization": basic("wrong")}):
        page, challenge = (await get(proxy, **headers)).page, await get(proxy, "/unlock", **headers)
        assert (SECRET in page, "<table" in page.partition('id="worst"')[2]) == (False, False)
        assert 'href="./unlock?then=%23open-' in page
        assert (challenge.status, challenge.headers["WWW-Authenticate"][:5]) == (401, "Basic")
    assert (await get(proxy, "/unlock", Authorization=basic("sesame"))).status == 303


async def test_without_a_token_content_is_for_loopback_names_only(caught):
    proxy = await caught()
    assert SECRET in (await get(proxy)).page
    assert SECRET not in (await get(proxy, Host="site.example")).page
    refusal = await get(proxy, "/unlock", Host="site.example")
    assert (refusal.status, "--admin-token" in refusal.page) == (403, True)


async def test_a_ledger_that_hangs_and_then_fails_costs_one_thread_and_only_the_tokens(caught, monkeypatch):
    proxy, release, calls = await caught(), threading.Event(), []

    def find(ledger, audit_id):
        calls.append(audit_id)
        release.wait(30)
        raise LedgerError("gone")

    with monkeypatch.context() as patch:
        patch.setattr(search, "by_audit_id", find)
        pages = [(await get(proxy)).page for _ in range(2)]
        assert len(calls) == 1
        release.set()
        pages.append((await get(proxy)).page)
    assert all("The ledger does not answer" in section(page, "worst") for page in pages)
    assert SECRET in (await get(proxy)).page


async def test_the_live_page_and_the_report_show_the_same(caught, tmp_path):
    live, written = (await get(await caught())).page, report(tmp_path / "ledger.db")
    for name in ("verdict", "evidence", "measures", "positions", "slices", "coverage", "worst"):
        assert section(live, name).removesuffix(" This audit's own page") == section(written, name)


def test_by_default_no_prompt_token_id_or_credential_is_left_anywhere(tmp_path):
    def send(url, body=None, key="client-s3cret"):
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        request = urllib.request.Request(url, body and json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request) as reply:
            return reply.read()

    keys = [f"--{name}={name}-s3cret" for name in ("reference-key", "candidate-key", "admin-token")]
    with lab() as reference, lab("--fault", "kv-bits=3") as candidate:
        with serve(tmp_path, candidate, reference, *keys) as proxy:
            reply = json.loads(send(proxy.url + CHAT, chat(SECRET, return_token_ids=True)))
            send(proxy.url + CHAT, chat(SECRET, stream=True, temperature=1, seed=1))
            for refused in ({"model": SECRET}, {"max_tokens": SECRET}):
                with suppress(urllib.error.HTTPError):
                    send(proxy.url + CHAT, chat(SECRET, **refused))
            assert "violation" in [record.outcome for record in proxy.records(4)]
            left = [
                send(proxy.admin + path, key="admin-token-s3cret") for path in ("/", "/metrics", "/verdict")
            ]
        subprocess.run([*DRIFTGATE, "report"], cwd=tmp_path, check=True)
    assert {"driftgate.db", "serve.log", "driftgate-report.html"} <= {
        each.name for each in tmp_path.iterdir()
    }
    everything = b"".join(left + [each.read_bytes() for each in tmp_path.iterdir()]).decode(errors="replace")
    everything = everything.replace('"options":["return_token_ids"]', "")  # a field's name, with no ids
    choice = reply["choices"][0]
    for text in ("kraken", "s3cret", choice["message"]["content"][:16], "token_ids", "prompt_ids"):
        assert text not in everything
    for ids in (reply["prompt_token_ids"], choice["token_ids"]):
        assert not re.search(r"\D{1,3}".join(map(str, ids[:6])), everything)


def test_the_demo_ends_with_the_faulty_builds_report(tmp_path):
    output = tmp_path / "demo.html"
    command = [*DRIFTGATE, "demo", "--model", "tiny", "--output", output]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.split()[-1] == output.as_uri()
    assert section(output.read_text(), "verdict").startswith("✕ Fail")
    assert "Logprobs at position" in section(output.read_text(), "worst")


def test_a_key_that_the_first_release_stored_is_not_shown(tmp_path):
    request = json.dumps({"input": SECRET, "api_key": "sk-1", "tools": [{"authorization": "sk-2"}]})
    store(tmp_path / "ledger.db", [audit(0.02, content=content(request))])
    page = report(tmp_path / "ledger.db")
    assert (SECRET in page, "sk-1" in page, "sk-2" in page) == (True, False, False)
