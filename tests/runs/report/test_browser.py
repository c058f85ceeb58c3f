"""The page in headless Chromium."""

import json

import pytest

from tests.runs.report.browsing import show_as, texts
from tests.runs.report.pages import audit, clean, content, report, store
from tests.support.process import eventually, fetch, lab, serve
from tests.support.servers import CHAT, chat

pytestmark = pytest.mark.services

PROMPT = "</p></details><script>document.title = 'ran'</script><img src=x>"
TOKEN = '"><img src=x onerror=alert(1)>'
MODEL = "<marquee>lab</marquee>"
INJECTED = "main :is(img, script, marquee)"


def open_report(browser, folder, prompt=PROMPT, model=MODEL):
    kept = content(json.dumps({"messages": [{"role": "user", "content": prompt}]}), model, TOKEN)
    store(folder / "ledger.db", [*clean(30), audit(0.02, model=model, content=kept)], name=model)
    report(folder / "ledger.db")
    browser.get((folder / "report.html").as_uri())
    browser.find_element("css selector", "summary").click()


def test_html_in_a_prompt_a_token_and_a_model_name_shows_as_text(browser, tmp_path):
    open_report(browser, tmp_path)
    assert texts(browser, ".prompt") == [f"user\n{PROMPT}"]
    assert texts(browser, ".reply span") == [TOKEN] * 4
    assert texts(browser, ".model") == [MODEL]
    assert MODEL in texts(browser, "#slices")[0]
    assert (texts(browser, INJECTED), browser.title) == ([], f"Undecided · {MODEL} · driftgate")
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert browser.get_log("browser") == []


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_fits_a_phone_and_follows_the_colour_scheme(browser, tmp_path, scheme):
    show_as(browser, 375, scheme)
    open_report(browser, tmp_path, prompt="x" * 900, model="m" * 200)
    assert (
        browser.execute_script("const d = document.documentElement; return d.scrollWidth - d.clientWidth")
        == 0
    )
    colours = "const s = getComputedStyle(document.body); return [s.backgroundColor, s.color]"
    paper, ink = (int(each[4:].partition(",")[0]) for each in browser.execute_script(colours))
    assert (paper - ink if scheme == "light" else ink - paper) > 180


def test_the_live_page_refreshes_around_an_open_audit_and_says_when_the_proxy_is_gone(browser, tmp_path):
    top = "return document.querySelector('details[open]').getBoundingClientRect().top"
    flags = "--keep-content", "violations", "--admin-token", "sesame"
    named = "--served-name", MODEL
    with lab(*named) as reference, lab(*named, "--fault", "kv-bits=3") as candidate:
        with serve(tmp_path, candidate, reference, *flags) as proxy:
            fetch(proxy.url + CHAT, chat(PROMPT, model=MODEL))
            proxy.records(1)
            browser.get(proxy.admin)
            assert texts(browser, ".prompt") == []
            browser.get(proxy.admin.replace("//", "//me:sesame@") + "/unlock")
            browser.get(proxy.admin)  # Chromium sends no remembered password to a URL that holds one
            browser.get_log("browser")
            browser.find_element("css selector", "summary").click()
            browser.find_element("css selector", "[open] .more summary").click()
            browser.execute_script("document.querySelector('details[open]').scrollIntoView()")
            browser.execute_script("document.querySelector('.scroll').scrollTop = 40")
            before = browser.execute_script(top)
            for number in range(4):
                fetch(proxy.url + CHAT, chat(f"{PROMPT} {number}", model=MODEL))
            eventually(lambda: len(texts(browser, ".prompt")) == 5)
            assert texts(browser, "h1") == ["✕ Fail"]
            assert texts(browser, "details[open] :is(.model, .prompt)") == [MODEL, f"user\n{PROMPT}"]
            assert browser.execute_script(top) == pytest.approx(before, abs=2)
            assert browser.execute_script("return document.querySelector('[open] .scroll').scrollTop") == 40
            assert (texts(browser, INJECTED), browser.get_log("browser")) == ([], [])
        assert eventually(browser.find_element("id", "lost").is_displayed)
