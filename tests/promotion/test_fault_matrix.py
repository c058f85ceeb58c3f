"""Every fault of the lab, crossed with every kind of request, streamed or not.

In each cell, a client's reply from the faulty lab is compared with its reply from an honest one. The requests
whose replies differ are audited through the proxy. Their records then make up a fifth of a long run of clean
audits, which must never pass.
"""

from collections import Counter, defaultdict
from dataclasses import fields

import pytest

from driftgate.lab import Faults
from tests.doubles import vllm_apis
from tests.promotion.kinds import KINDS, LONG, LOW_LIMIT
from tests.promotion.rig import CELLS, Cell, Rig
from tests.promotion.runs import ONE_IN, first_decision

pytestmark = pytest.mark.slow

ADAPTER = "adapter"
WRONG_ROPE = {"rope_base": 10_000}

FAULTS = {
    "weight_bits": {"weight_bits": 4},
    "kv_bits": {"kv_bits": 4},
    "rope_base": WRONG_ROPE,
    "rope_past_low_limit": WRONG_ROPE | {"rope_from": LOW_LIMIT},
    "rope_past_1024": WRONG_ROPE | {"rope_from": LONG},
    "nan_after": {"nan_after": 6},
} | {
    name: {name: True}
    for name in """
        stale_blocks batch_leak stuck_token double_bos force_greedy ignore_temperature ignore_top_k
        ignore_top_p biased_acceptance ignore_eos_token early_stop missed_stop split_utf8 drop_spaces
        drop_arguments leak_markup ignore_schema wrong_adapter zero_logprobs shifted_logprobs
    """.split()  # noqa: SIM905
}

NEEDED_FIELDS = {
    "ignore_top_k": {"top_k": 3},
    "ignore_top_p": {"top_p": 0.6},
    "wrong_adapter": {"model": ADAPTER},
}
"""These faults show only with a certain field, so every request of their row has it."""

FAULTS_OF_A_REFERENCE = {"scoring_offset_after", "scoring_shift", "ignore_salt"}
"""They spoil the scoring of prompts, and leave generation alone."""

FAULTS_OF_OWN_CALLS = set(
    """
    rename_calls alter_numbers guess_types strip_arguments lose_calls swallow_bad_calls leak_reasoning
    flatten_schemas
    """.split()  # noqa: SIM905
)
"""They need a model that writes calls or thoughts by itself. `test_fault_kinds.py` has each of them fail."""

UNJUDGED = {
    "prompt_over_limit",
    "reply_crosses_limit",
    "responses_forced_call",
    "messages_sampled",
    "messages_forced_call",
}
"""Kinds that keep even an honest build from passing. With a fault, they may end `undecided` or `fail`."""

UNDECIDED = {
    "nan_after": "logprobs",
    "stuck_token": "forced_call forced_call/stream schema schema/stream",
    "missed_stop": "stop_occurs/stream",
    "early_stop": "forced_call messages messages/stream",
}
"""The other cells in which a fault reaches clients and the run ends `undecided`, where `fail` is deserved."""

WITHIN_NOISE = {"stale_blocks": "long"}
"""One stale block among a thousand like tokens moves the logprobs as little as bfloat16 does, to a KL
of 0.0005. It flips near-ties, as an honest build would, so this cell is left out."""

HANDFUL = 2
"""The requests that each cell starts with."""

DRAWS_TO_DIFFER = 8
"""A wrong sampler often draws what a right one would, so a sampled cell is tried this often for a change."""

ENOUGH = 64
"""As many changed replies as a run holds by the time that it can pass, so that none need be used twice."""

_clean_records = []


@pytest.fixture
def start_rig(start_lab, listen, start_proxy, tmp_path):
    async def start(name, **faults):
        # Speculation makes other draws from the same seed, so the twin of a lab that speculates must too.
        build = {"adapter": ADAPTER, "speculative": "biased_acceptance" in faults}
        candidate, honest = [
            await vllm_apis.in_front_of(await start_lab(**build, **each), listen, repeatable=True)
            for each in (faults, {})
        ]
        unthrottled = {"reference_tokens_per_second": 1e9, "reference_concurrency": 16}
        proxies = {
            low: await start_proxy(
                candidate, honest, ledger=str(tmp_path / f"{name}-{low}.db"), **unthrottled, **limit
            )
            for low, limit in ((False, {}), (True, {"reference_max_tokens": LOW_LIMIT}))
        }
        return Rig(candidate, honest, proxies, NEEDED_FIELDS.get(name, {}))

    return start


@pytest.fixture
async def clean(start_rig):
    """The other four fifths of the traffic. It is greedy, so it has no draws to be counted twice."""
    if not _clean_records:
        audited = await (await start_rig("clean")).audit(
            numbered([Cell("greedy", False), Cell("greedy", True)])
        )
        _clean_records.extend(record for _, record in audited.values())
    assert {record.outcome for record in _clean_records} == {"clean"}
    return _clean_records


def numbered(cells, start=0, stop=HANDFUL):
    return [(cell, number) for cell in cells for number in range(start, stop)]


async def verdicts_where_clients_are_affected(rig, clean, cells):
    """By cell, the run's verdict, and the records of the changed replies.

    A fault of the sampler shows only over many replies, each of them clean. So while a cell has clean records
    and has not failed, its requests are doubled. Sampled replies are then audited whether they changed or
    not, since to pick among draws would bias the sampler's test.
    """
    changed, unchanged, verdicts = defaultdict(list), defaultdict(list), {}
    start, stop = 0, HANDFUL
    while cells:
        draws = [cell for cell in cells if changed[cell] and KINDS[cell.kind].sampled]
        picked = await rig.changed(numbered([cell for cell in cells if cell not in draws], start, stop))
        for (cell, _), (differs, record) in (await rig.audit(numbered(draws, start, stop) + picked)).items():
            (changed if differs else unchanged)[cell].append(record)
        unsettled = [
            cell
            for cell in cells
            if KINDS[cell.kind].sampled and not changed[cell] and stop < DRAWS_TO_DIFFER
        ]
        for cell in filter(changed.get, cells):
            verdicts[cell] = first_decision(changed[cell], clean, unchanged[cell])
            if verdicts[cell] == "fail" or all(record.outcome != "clean" for record in changed[cell]):
                continue
            if stop >= ENOUGH and len(changed[cell]) * ONE_IN < stop:
                del verdicts[cell]  # Even if all traffic were of this kind, under a fifth would be changed.
            elif len(changed[cell]) < ENOUGH and stop < 2 * ENOUGH:
                unsettled.append(cell)
        cells, start, stop = unsettled, stop, 2 * stop
    return verdicts, changed


def described(records):
    return dict(Counter(" ".join(filter(None, (record.outcome, record.reason))) for record in records))


def test_every_fault_of_the_lab_is_listed():
    listed = {name for faults in FAULTS.values() for name in faults}
    assert listed | FAULTS_OF_A_REFERENCE | FAULTS_OF_OWN_CALLS == {fault.name for fault in fields(Faults)}


@pytest.mark.parametrize("fault", FAULTS)
async def test_a_fault_that_reaches_a_fifth_of_the_clients_never_passes(start_rig, clean, fault):
    rig = await start_rig(fault, **FAULTS[fault])
    cells = [cell for cell in CELLS if cell.kind != WITHIN_NOISE.get(fault)]
    verdicts, records = await verdicts_where_clients_are_affected(rig, clean, cells)
    assert verdicts, "the fault changed no reply"
    passed = {str(cell): described(records[cell]) for cell in verdicts if verdicts[cell] == "pass"}
    assert not passed, f"these passed: {passed}"
    undecided = {
        str(cell): described(records[cell])
        for cell in verdicts
        if verdicts[cell] == "undecided" and cell.kind not in UNJUDGED
    }
    assert set(undecided) == set(UNDECIDED.get(fault, "").split()), f"these are undecided: {undecided}"


async def test_without_a_fault_no_reply_changes_and_every_kind_that_can_be_judged_passes(start_rig, clean):
    audited = await (await start_rig("honest")).audit(numbered(CELLS))
    assert [request for request, (differs, _) in audited.items() if differs] == []
    verdicts = {
        cell: first_decision([audited[request][1] for request in numbered([cell])], clean) for cell in CELLS
    }
    assert verdicts == {cell: "undecided" if cell.kind in UNJUDGED else "pass" for cell in CELLS}


async def test_the_kinds_are_what_their_names_say(start_rig):
    rig = await start_rig("honest")
    got = {kind: await rig.expected(Cell(kind, False), 0) for kind in KINDS}
    assert all(each.status == 200 and (each.text or each.calls) for each in got.values())
    assert {kind for kind, each in got.items() if each.calls} == {kind for kind in KINDS if "call" in kind}
    assert got["long"].prompt_tokens > LONG
    assert got["prompt_over_limit"].prompt_tokens > LOW_LIMIT
    assert 0 < LOW_LIMIT - got["reply_crosses_limit"].prompt_tokens < got["reply_crosses_limit"].reply_tokens
    assert got["stop_occurs"].reply_tokens < got["greedy"].reply_tokens
    assert got["stop_never_occurs"] == got["greedy"] != got["sampled"]
