"""The checks on one reply, and on the audits of all of them."""

import json
import re
from collections import Counter
from contextlib import suppress
from typing import Any

from bench.soak.connection import Got
from bench.soak.findings import Check, Findings
from bench.soak.orders import BROKEN, MALFORMED, SOUND, Order
from driftgate.core.evidence import CONTROL

_LAST_EVENT = re.compile(rb"(?:^|(?<=\n\n)|(?<=\r\r))data: ?(\{\"error\".*)\n\n\Z")
_COMMENT = b": \n\n"
_BEFORE_ANY_REPLY = {"hangs_up": 502, "bad_status_line": 502, "silent": 504}


def _is_own_error(data: bytes) -> bool:
    with suppress(ValueError, LookupError, TypeError):
        return bool(json.loads(data)["error"]["type"] == "driftgate_error")
    return False


def _first_difference(one: bytes, other: bytes) -> int:
    differing = (at for at, (mine, its) in enumerate(zip(one, other, strict=False)) if mine != its)
    return next(differing, min(len(one), len(other)))


def judge_reply(findings: Findings, order: Order, got: Got) -> None:
    subject = f"{order.nonce} ({order.fault}, {'sampled' if order.sampled else 'unsampled'})"
    body, due = bytes(got.body), b"".join(order.pieces())
    if order.fault == "bad_sse":  # in a hold, its comment overtakes the events before it
        body, due = (each.replace(_COMMENT, b"") for each in (body, due))
    refused = got.complete and got.status in (502, 504) and _is_own_error(body)
    answered = got.complete and not refused
    if got.status is not None and not refused:
        if not got.complete and (last := _LAST_EVENT.search(body)) and _is_own_error(last[1]):
            body = body[: last.start()]
        own = got.status == order.status and got.headers.get(b"x-nonce") == order.nonce.encode()
        same = body == due if got.complete else due.startswith(body)
        at = len(body) if same else _first_difference(body, due)
        wrong = f"{got}, for {got.headers.get(b'x-nonce')!r}; from byte {at} it has {body[at : at + 60]!r}"
        findings.expect(Check.INTACT, own and same, subject, wrong)
    if order.fault in BROKEN:
        status = None if order.excused else _BEFORE_ANY_REPLY.get(order.fault)
        told = not answered and not got.hung and status in (None, got.status)
        findings.expect(Check.VISIBLE, told, subject, str(got))
    else:
        may_fail = order.excused or order.fault not in SOUND
        findings.expect(Check.SERVED, answered or (may_fail and not got.hung), subject, str(got))


def _is_possible(record: dict[str, Any], order: Order | None) -> bool:
    outcome, reason, traits = record["outcome"], record.get("reason"), record["traits"]
    if order is None:  # a WebSocket, which has no request id
        return traits["endpoint"] == "other" and reason in ("unsupported_route", "candidate_broke_off")
    untouched = record["evidence"] == "text"
    if order.sampled and (untouched or CONTROL in traits["drawn"]):
        return False
    if outcome == "clean":
        return order.sampled and order.fault not in (*MALFORMED, "refuses_fields", *_BEFORE_ANY_REPLY)
    if outcome == "violation" or reason == "internal":  # both servers run one model, whatever their faults
        return False
    return order.sampled or untouched or order.excused or reason in ("engine_unknown", "queue_full")


def reconcile(
    findings: Findings, orders: dict[str, Order], stored: list[dict[str, Any]], logged: list[dict[str, Any]]
) -> None:
    """Each request that the candidate saw sampled has one outcome, the same in the ledger and the log.

    One that it saw untouched may have one too: as a control, or because the evidence was stepped down.
    """
    records = Counter(each.get("request_id") for each in stored)
    for order in orders.values():
        if order.sampled or records[order.nonce]:
            count = records[order.nonce]
            findings.expect(Check.COUNTED, count == 1, order.nonce, f"{count} records ({order.fault})")
            findings.done["Sampled"]["seen by the candidate" if order.sampled else "untouched or unsent"] += 1
    for record in stored:
        nonce, outcome, reason = str(record.get("request_id")), record["outcome"], record.get("reason")
        findings.done["Outcomes"][outcome] += 1
        findings.done["Sampled"]["controls"] += CONTROL in record["traits"]["drawn"]
        of = orders.get(nonce)
        possible = _is_possible(record, of)
        what = f"{outcome}, {reason}, {record.get('detail')} ({of and of.fault})"
        findings.expect(Check.COUNTED, possible, nonce, f"its record cannot be right: {what}")

    in_ledger, in_log = (
        Counter((str(each.get("request_id")), each["id"], each["outcome"]) for each in audits)
        for audits in (stored, logged)
    )
    for key in in_ledger | in_log:
        counts = f"{key[2]} {in_ledger[key]} times in the ledger, and {in_log[key]} in the log"
        findings.expect(Check.COUNTED, in_ledger[key] == in_log[key], key[0], counts)
    findings.done["Sampled"].update({"in the ledger": len(stored), "in the log": len(logged)})
    clean = findings.done["Outcomes"].get("clean") or not any(each.sampled for each in orders.values())
    findings.expect(Check.EXERCISED, clean, "the audits", "none was clean")
