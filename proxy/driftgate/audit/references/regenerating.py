"""A reference that takes no prompt ids, and so cannot be probed at a chosen position.

It answers the request itself, greedily. Up to and including the first token at which the two replies differ,
both servers had the same prefix, so their logprobs can be compared that far. Nothing later can convict.
"""

from contextlib import suppress
from dataclasses import replace

from driftgate.audit.questions.rendering import require_same_length
from driftgate.audit.references.judge import Judge, Rows, findings_in
from driftgate.core.checks.markup import SPECIAL
from driftgate.core.evidence import (
    STAND_IN,
    AuditError,
    Finding,
    Reason,
    Row,
    Served,
    Unauditable,
    stand_in,
)
from driftgate.engines import RequestScorer
from driftgate.engines.entries import is_whole
from driftgate.engines.spelling import has_stand_ins

ENOUGH_POSITIONS = 8
"""A reply is clean only if the reference's own reply matches it for this many positions, or to its end."""

_FULL_LIST = 10


class RegeneratingReference:
    def __init__(self, judge: Judge) -> None:
        assert judge.request is not None
        self._judge = judge
        self._request = judge.request.single(judge.served.index).bare(judge.session.model)
        engine = judge.session.engine
        can_score = isinstance(engine, RequestScorer) and not has_stand_ins(judge.served)
        self._trusted = can_score and judge.session.server.trust.fault is None
        self._on_probation = can_score and not self._trusted
        self._scored: Rows | None = None
        self._bounds: dict[int, Row] = {}
        """Upper bounds for served tokens that a regeneration did not list. They are not measurements."""

    async def screen(self) -> list[Finding]:
        """Score the reply, if the server can. Otherwise there is no cheap screen, and `confirm` does all."""
        judge = self._judge
        if self._request.endpoint == "completions" and not isinstance(self._request.prompts[0], str):
            raise Unauditable(Reason.UNSUPPORTED_OPTION, "the reference takes no prompt of token ids")
        if not self._trusted:
            return []
        scoring = await judge.session.score_request(self._request, judge.served)
        require_same_length(judge.served.prompt_tokens, scoring.prompt_count)
        if scoring.fault:
            judge.distrust_scoring(scoring.fault)
            return []
        self._scored = dict(enumerate(scoring.rows))
        return await judge.adopt("scoring", self._scored)

    async def confirm(self, findings: list[Finding]) -> None:
        judge, judgement, scored = self._judge, self._judge.judgement, self._scored
        if scored is not None and not (findings or judge.spot_check_is_due()):
            return
        rows = await self._regenerated()
        numbered = _with_ids(rows)
        if scored is not None and numbered and (fault := judge.contradiction(scored, numbered)):
            judge.distrust_scoring(fault)
            scored, findings = None, []
        if scored is not None and not findings:
            return
        await self._judge_regeneration(rows, scored)
        if self._on_probation and numbered:
            with suppress(AuditError):
                judge.review_trust(await judge.session.score_request(self._request, judge.served), numbered)
        if judgement.confirmed or judgement.reference_fault:
            return
        if findings:
            judgement.flagged = True
            raise Unauditable(
                Reason.UNCONFIRMED, "scoring exceeded a limit only where regeneration does not reach"
            )
        if len(rows) < min(ENOUGH_POSITIONS, len(judge.served.token_ids) - 1):
            raise Unauditable(
                Reason.CUT_SHORT, "the reference's own reply differed from it too soon to call it clean"
            )

    async def _judge_regeneration(self, rows: Rows, scored: Rows | None) -> None:
        """A finding counts only if it also shows in the reference's scoring, or in a second regeneration."""
        judge = self._judge
        findings = await judge.adopt("regeneration", self._with_bounds(rows), scored)
        if not findings:
            return
        witness = scored or await self._regenerated()
        again = {at: witness[at] for at in judge.judgement.rows if at in witness}
        if scored is None and judge.contradiction(rows, again):
            judge.judgement.reference_fault = "it gave two answers to the same request"
            return
        results = judge.check_within(self._with_bounds(again), scored or judge.judgement.rows)
        repeated = {(each.check, each.measure): each.value for each in findings_in(results)}
        await judge.settle(
            [
                judge.graded(each, min(each.value, repeated[each.check, each.measure]))
                for each in findings
                if (each.check, each.measure) in repeated
            ]
        )

    async def _regenerated(self) -> Rows:
        served = self._judge.served
        length = min(len(served.token_ids), self._judge.policy.reference.screening_probes)
        theirs = await self._judge.session.regenerate(self._request, length)
        require_same_length(served.prompt_tokens, theirs.prompt_count)
        by_bytes = has_stand_ins(served) or has_stand_ins(theirs)
        rows: dict[int, Row] = {}
        for at in range(min(length, len(theirs.token_ids))):
            row, picked = theirs.rows[at], theirs.token_ids[at]
            if by_bytes:
                ours = await self._tokens_by_name(at)
                if served.token_ids[at] not in ours.values():
                    break
                renamed = {
                    token: ours.get(name, stand_in(name))
                    for token in row
                    if is_whole(name := theirs.names[token])
                }
                row, picked = {renamed[token]: row[token] for token in renamed}, renamed.get(picked, -1)
            if not row:
                break
            rows[at], self._bounds[at] = row, self._bound(row, at, theirs)
            if picked != served.token_ids[at]:
                break
        if not rows:
            raise Unauditable(
                Reason.NO_TOKEN_IDS, "the reply's first token cannot be matched on the reference"
            )
        if theirs.guessed_from is not None and len(rows) < 2:  # its first entry may not be its first token
            self._judge.served = replace(served, guessed_from=0)
        return rows

    async def _tokens_by_name(self, at: int) -> dict[bytes, int]:
        """The candidate's tokens at a position, except those that servers name in different ways."""
        served, tokens = self._judge.served, {}
        for token in (*served.rows[at], served.token_ids[at]):
            name = served.names.get(token)
            if name is None and (tokenizer := self._judge.candidate_tokenizer):
                name = (await tokenizer.piece(token)).encode(errors="replace")
            if name and is_whole(name) and not SPECIAL.fullmatch(name.decode()):
                tokens[name] = token
        return tokens

    def _with_bounds(self, rows: Rows) -> Rows:
        return {at: self._bounds.get(at, {}) | row for at, row in rows.items()}

    def _bound(self, row: Row, at: int, theirs: Served) -> Row:
        """An upper bound, in the candidate's favour, for a served token that a full top list lacks."""
        token = self._judge.served.token_ids[at]
        name = self._judge.served.names.get(token, b"").strip()
        respelled = any(theirs.names.get(each, b"").strip() == name != b"" for each in theirs.rows[at])
        if token in row or len(row) < _FULL_LIST or respelled or self._judge.decoding.scale != 1:
            return {}
        return {token: min(min(theirs.rows[at].values()), self._judge.served.rows[at].get(token, 0))}


def _with_ids(rows: Rows) -> Rows:
    """The rows without stand-in ids, to compare with scoring, which lists only real ids."""
    kept = {at: {token: row[token] for token in row if token < STAND_IN} for at, row in rows.items()}
    return {at: row for at, row in kept.items() if row}
