"""Ledgers with made-up audits, and the pages drawn from them."""

import html
import io
import re
import time
import uuid
from contextlib import closing, redirect_stdout
from types import SimpleNamespace

import click

from driftgate.cli import main
from driftgate.core.evidence import Binding, ChoiceResult, Finding, Record, Traits
from driftgate.core.policy import load_policy
from driftgate.runs.ledger import Ledger


def audit(kl=0.001, drift=0.02, model="lab", **fields):
    """A violation if `kl` is over the default limit."""
    findings = [Finding("kl", "mean KL", 1, kl, 0.005, (1,), pooled=True)] * (kl > 0.005)
    measures = {"kl": {"mean": kl}, "drift": {"mean": drift, "max": 4 * drift}}
    choice = ChoiceResult(0, 4, 4, "scoring", measures, {}, drift_by_position=(drift / 2, drift, 2 * drift))
    defaults = {"outcome": "violation" if findings else "clean", "findings": findings, "choices": [choice]}
    defaults |= {"fingerprint": uuid.uuid4().hex, "prompt_fingerprint": uuid.uuid4().hex}
    return Record(
        traits=Traits(greedy=True, model=model, prompt_tokens=9, reply_tokens=4), **defaults | fields
    )


def clean(count, age=0):
    return [audit(time=time.time() - age) for _ in range(count)]


def content(request='{"prompt": "The sea"}', model="lab", token=" is", length=4):
    kept = {"index": 0, "prompt_ids": [1], "token_ids": [7] * length, "pieces": [token] * length}
    kept |= {"rows": [{7: -0.25, 8: -2.0}] * length, "names": {7: token, 8: " was"}}
    kept["reference_rows"] = {at: {7: -1.5, 8: -0.5} for at in range(length)}
    return {"request": request, "model": model, "text": {0: token * length}, "choices": [kept]}


def store(path, records, command="serve", name="", inputs="", policy=None):
    """The id of a new run that holds `records`."""
    policy = policy or load_policy("default")
    binding = Binding(
        command, name, policy.hash, "http://c", "http://r", "vllm 0.32.0 lab", "vllm 0.31", inputs
    )
    with closing(Ledger(str(path))) as ledger:
        return ledger.append(ledger.open_run(binding, policy, resume=False), records)[0].id


def run_report(ledger, *flags, output=None):
    output = output or ledger.with_name("report.html")
    try:
        with redirect_stdout(io.StringIO()) as printed:
            main(["report", "--ledger", str(ledger), "--output", str(output), *flags], standalone_mode=False)
    except click.ClickException as error:
        return SimpleNamespace(exit_code=error.exit_code, output=error.message)
    return SimpleNamespace(exit_code=0, output=printed.getvalue())


def report(ledger, *flags):
    done = run_report(ledger, *flags)
    assert done.exit_code == 0, done.output
    return ledger.with_name("report.html").read_text()


def section(page, name):
    """Its text, without tags and on one line."""
    inner = re.search(rf'<section id="{name}".*?>(.*?)</section>', page, re.DOTALL)[1]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", inner)).split())
