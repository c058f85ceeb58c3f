"""Every screen of the admin port in Chromium, as an operator meets it, on both kinds of ledger."""

import json
import os
import shlex
import signal
import subprocess
from contextlib import ExitStack

import pytest
from selenium.webdriver.support.select import Select
from yarl import URL

from driftgate.core.evidence import Finding, Record
from tests.runs.report.browsing import assert_fits, click, text, texts
from tests.runs.report.pages import audit, clean, content, store
from tests.support.process import DRIFTGATE, driftgate, eventually, fetch, serve
from tests.support.servers import CHAT, chat

pytestmark = pytest.mark.services

DAY = 86_400
PERSIAN = "می\u200cخواهم بدانم؟ Python 3!"  # noqa: RUF001
EMOJI = "👩\u200d👩\u200d👧 10\u00a0km 🏴\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f"


@pytest.fixture
def start(tmp_path, location):
    with ExitStack() as stack:

        def proxy(candidate, reference, *flags):
            return stack.enter_context(serve(tmp_path, candidate, reference, "--ledger", location, *flags))

        def own_lab(*flags):
            """A lab whose process the test may stop."""
            command = [*DRIFTGATE, "lab", "--listen", "127.0.0.1:0", *flags]
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
            stack.callback(process.kill)
            process.url = process.stdout.readline().split()[-1]
            return process

        proxy.lab = own_lab
        yield proxy


def send(proxy, count, **fields):
    before = sum(proxy.verdict()["audits"].values())
    for number in range(before, before + count):
        fetch(proxy.url + CHAT, chat(f"Question {number}", **fields))
    eventually(lambda: sum(proxy.verdict()["audits"].values()) >= before + count)


def shows(browser, selector, words):
    """Waits for the page to refresh itself."""
    eventually(lambda: words in text(browser, selector), 45)


def test_runs_and_audits_are_listed_filtered_and_found(browser, start, honest, location):
    records = [audit(0.02 if at % 5 == 0 else 0.001, content=content()) for at in range(120)]
    for at, each in enumerate(records):
        each.traits.replica, each.request_id = f"gpu-{at % 3}", f"req-{at}"
    skipped = Record("skipped", "too_long", "the prompt has 9,000 tokens")
    passed, failed = (
        store(location, clean(300, age=DAY), name="v1"),
        store(location, [*records, skipped], name="v2"),
    )
    proxy = start(honest, honest)
    browser.get(proxy.admin)
    assert f"{proxy.url}/v1 as their base URL" in text(browser, "#start")
    assert_fits(browser, "empty")

    click(browser, "nav a[href$=runs]")
    _, second, first = (" ".join(each.split()) for each in texts(browser, "#runs tbody tr"))
    assert (first[:12], "✓ Passed" in first, first.split()[-2:]) == (passed, True, ["0.001", "0.02"])
    assert (second[:12], "✕ Failed" in second) == (failed, True)
    assert_fits(browser, "runs")
    browser.get(f"{proxy.admin}/runs/{passed[:6]}")
    assert (text(browser, "h1"), "A gate needs a fresh pass" in text(browser, "#verdict")) == (
        "✓ Passed",
        True,
    )
    assert "prompts of 1,024 tokens or more" in text(browser, "#slices")
    assert not {"_", "<", "="} & set(text(browser, "#verdict, #slices"))
    assert_fits(browser, "passed")

    browser.get(f"{proxy.admin}/audits?run={failed[:6]}")
    assert len(texts(browser, "#list tbody tr")) == 50
    assert_fits(browser, "audits")
    click(browser, "[rel=next]")
    assert texts(browser, "#list tbody code")[0] == records[70].id[:12]
    for name, choice in (("check", "kl"), ("replica", "gpu-0")):
        Select(browser.find_element("name", name)).select_by_value(choice)
    click(browser, ".filters button")
    eventually(
        lambda: texts(browser, "#list tbody code") == [records[at].id[:12] for at in range(105, -1, -15)]
    )
    browser.find_element("name", "id").send_keys("req-41\n")
    shows(browser, "#audit", records[41].id)
    assert text(browser, "h1") == "Clean"
    browser.get(f"{proxy.admin}/audits/{skipped.id[:8]}")
    assert "the prompt has 9,000 tokens" in text(browser, "#audit")
    assert_fits(browser, "skipped")
    assert browser.get_log("browser") == []
    browser.find_element("name", "id").send_keys("<b>none\n")
    shows(browser, "#list", "Audits with the id <b>none No audit has that id.")
    assert_fits(browser, "not-found")
    browser.get(f"{proxy.admin}/runs/nonesuch")
    assert "no run" in text(browser, "#problem")


def test_an_audit_shows_what_people_wrote_and_got_as_they_saw_it(browser, start, honest, location):
    parts = [
        {"type": "text", "text": f"{EMOJI} \u202ehidden"},
        {"type": "image_url", "image_url": {"url": "data:,"}},
    ]
    turns = [{"role": "user", "content": parts}, {"role": "user", "content": PERSIAN}]
    kept = content(json.dumps({"messages": turns}), token=" سلام", length=100) | {
        "text": {0: "what the client got"}
    }
    far = audit(0.02, content=kept, findings=[Finding("kl", "mean KL", 80, 0.02, 0.005)])
    never = audit(0.02, findings=[Finding.counted("health", "NaN", 0, "a logprob is NaN")])
    run = store(location, [far, never])
    proxy = start(honest, honest)
    browser.get(f"{proxy.admin}/runs/{run}")
    assert texts(browser, "#audits summary b") == ["✕", "4×"]  # noqa: RUF001
    browser.get(f"{proxy.admin}/audits/{far.id}")
    assert texts(browser, ".prompt div") == [f"{EMOJI} \\u202ehidden\n[image]", PERSIAN]
    directions = (
        "return [...document.querySelectorAll('.prompt div, .reply')].map(each => each.matches(':dir(rtl)'))"
    )
    assert browser.execute_script(directions) == [False, True, True]
    first, second, *_ = browser.find_elements("css selector", ".reply span")
    assert first.location["x"] > second.location["x"]
    assert texts(browser, ".got") == ["what the client got"]
    assert texts(browser, ".nearest td:first-child") == [str(at) for at in range(75, 86)]
    assert texts(browser, ".nearest .marked td:first-child") == ["80"]
    assert_fits(browser, "audit")
    variables = os.environ | {"PGUSER": URL(location).user or "", "PGPASSWORD": URL(location).password or ""}
    _, *arguments = shlex.split(text(browser, ".command"))
    assert far.id in driftgate(*arguments, env=variables).stdout


def test_a_pass_is_not_green_while_the_reference_is_frozen(browser, start, honest, write_policy):
    reference, policy = start.lab(), write_policy("verdict.budget = 0.5")
    proxy = start(honest, reference.url, "--policy", policy, "--reference-timeout", "2")
    while proxy.verdict()["verdict"] != "pass":
        send(proxy, 5, max_tokens=6)
    browser.get(proxy.admin)
    assert (text(browser, "#verdict.pass h1"), "✓ Answering" in text(browser, "#reference")) == (
        "✓ Pass",
        True,
    )
    work = text(browser, "#reference").partition("Work done")[2]
    reference.send_signal(signal.SIGSTOP)
    send(proxy, 1, max_tokens=6)
    shows(browser, ".warning", "The reference does not answer")
    assert (texts(browser, "#verdict.pass"), "Answering" in text(browser, "#reference")) == ([], False)
    assert text(browser, "#reference").partition("Work done")[2] == work
    assert_fits(browser, "frozen")
    reference.send_signal(signal.SIGCONT)
    while proxy.verdict()["verdict"] != "pass" or proxy.verdict()["reference_silent_seconds"]:
        send(proxy, 5, max_tokens=6)
    shows(browser, "#verdict.pass h1", "Pass")

    as_of = text(browser, "#top time")
    proxy.process.terminate()
    shows(browser, "#lost:not([hidden])", f"This page is as of {as_of[:10]}")
    banner, top = (browser.find_element("id", name).rect for name in ("lost", "top"))
    assert (banner["y"] + banner["height"] <= top["y"], browser.title) == (True, "No contact · driftgate")
    assert_fits(browser, "lost")


def test_a_failure_is_signed_into_and_then_gives_way_to_the_next_build(browser, start, honest):
    candidate = start.lab("--fault", "double-bos")
    proxy = start(candidate.url, honest, "--keep-content", "violations", "--admin-token", "sesame")
    send(proxy, 5, max_tokens=24)
    old = proxy.verdict()["run"]["id"]
    browser.get(proxy.admin)
    shows(browser, ".warning", "Preflight found a problem with the template")
    click(browser, "#audits > details:nth-child(2) > summary")
    opened = browser.find_element("css selector", "details[open]").get_attribute("id")
    link = browser.find_element("css selector", "details[open] .unlock").get_attribute("href")
    browser.get(link.replace("//", "//me:sesame@"))  # as if typed into the browser's dialog
    browser.get("about:blank")
    browser.get(link)
    assert "Question" in text(browser, f"#{opened}[open] .prompt")
    candidate.kill()
    shows(browser, ".warning", "The candidate does not answer")
    assert text(browser, "h1") == "✕ Fail"
    assert_fits(browser, "failed")

    start.lab("--listen", candidate.url.removeprefix("http://"), "--served-version", "0.33.0")
    shows(browser, "#changed", f"Before it came run {old}")
    assert (text(browser, "#changed b"), texts(browser, "#audits details")) == ("The build changed", [])
    assert_fits(browser, "changed")
    click(browser, "#changed a")
    assert text(browser, "h1") == "✕ Fail"


def test_a_wrong_sampler_is_explained_with_examples(browser, start, honest):
    proxy = start(start.lab("--fault", "force-greedy").url, honest)
    while proxy.verdict()["verdict"] != "fail":
        send(proxy, 2, temperature=1, max_tokens=32, seed=None)
    browser.get(proxy.admin)
    assert "none of them counts as a violation" in text(browser, "#examples")
    assert "times as likely if drawn" in text(browser, "#examples li")
    assert_fits(browser, "sampler")
    click(browser, "#examples a")
    assert "sampling" in text(browser, "#checks")
