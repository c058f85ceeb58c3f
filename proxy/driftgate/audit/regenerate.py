"""Judging on a reference that takes no prompt ids, and so cannot be probed at a position of our choice.

It answers the request itself, greedily. Up to and including the first token at which the two replies part,
both servers had the same prefix, so their rows can be compared that far. Nothing later can convict.
"""

import random
from contextlib import suppress
from dataclasses import replace

from driftgate.audit.comparable import require_same_length
from driftgate.audit.judge import Judge, Judgement, Rows
from driftgate.audit.reference import Session
from driftgate.checks.markup import SPECIAL
from driftgate.engines import Engine
from driftgate.engines.entries import is_whole
from driftgate.engines.spelling import has_stand_ins
from driftgate.evidence import STAND_IN, AuditError, Decoding, Reason, Row, Served, Unauditable, stand_in
from driftgate.policy import Policy
from driftgate.wire.request import GenerationRequest

ENOUGH_POSITIONS = 8
"""A reply is clean only if the two stayed together this long, or to its end."""

_FULL_LIST = 10


class RegeneratingJudge(Judge):
    def __init__(
        self,
        session: Session,
        served: Served,
        decoding: Decoding,
        policy: Policy,
        rng: random.Random,
        judgement: Judgement,
        asked: tuple[Engine, str | None, GenerationRequest],
    ) -> None:
        """`asked` is the candidate, its model and the request that it answered."""
        super().__init__(session, served, decoding, policy, rng, judgement)
        self._candidate, self._model, request = asked
        self._bounds: dict[int, Row] = {}
        """For served tokens that a regeneration did not list. The reference never gave these numbers."""
        self._request = request.single(served.index).bare(session.model)

    async def run(self) -> None:
        if self._request.endpoint == "completions" and not isinstance(self._request.prompts[0], str):
            raise Unauditable(Reason.UNSUPPORTED_OPTION, "the reference takes no prompt of token ids")
        self._served = self._session.fit(self._served)
        judgement = self.judgement
        can_score = self._session.engine.scores and not has_stand_ins(self._served)
        trusted = can_score and self._trust.fault is None
        screen = await self._scored() if trusted else None
        suspect = screen is not None and bool(await self._adopt("scoring", screen))
        if screen is not None and not suspect and self._rng.random() >= self.policy.reference.spot_check_rate:
            return
        rows = await self._regenerated()
        numbered = _with_ids(rows)
        if screen is not None and numbered and (fault := self._contradiction(screen, numbered)):
            self._distrust(fault)
            screen, suspect = None, False
        if screen is not None and not suspect:
            return
        await self._by_regeneration(rows, screen)
        if can_score and not trusted and numbered:
            await self._score_again(numbered)
        if judgement.confirmed or judgement.reference_fault:
            return
        if suspect:
            judgement.flagged = True
            raise Unauditable(
                Reason.UNCONFIRMED, "scoring passed a limit only where regeneration does not reach"
            )
        if len(rows) < min(ENOUGH_POSITIONS, len(self._served.token_ids) - 1):
            raise Unauditable(
                Reason.CUT_SHORT, "the reference's own reply parted from it too soon to call it clean"
            )

    async def _by_regeneration(self, rows: Rows, screen: Rows | None) -> None:
        """A finding needs a second witness: the reference's scoring, or another regeneration."""
        findings = await self._adopt("regeneration", self._with_bounds(rows), screen)
        if not findings:
            return
        witness = screen or await self._regenerated()
        again = {at: witness[at] for at in self.judgement.rows if at in witness}
        if screen is None and self._contradiction(rows, again):
            self.judgement.reference_fault = "it gave two answers to the same request"
            return
        repeated = {
            (each.check, each.measure): each.value
            for result in self._check_within(self._with_bounds(again), screen or self.judgement.rows).values()
            for each in result.findings
        }
        await self._settle(
            [
                self._graded(each, min(each.value, repeated[each.check, each.measure]))
                for each in findings
                if (each.check, each.measure) in repeated
            ]
        )

    async def _scored(self) -> Rows | None:
        scoring = await self._session.score_request(self._request, self._served)
        require_same_length(self._served.prompt_tokens, scoring.prompt_count)
        if scoring.fault:
            self._distrust(scoring.fault)
        return None if scoring.fault else dict(enumerate(scoring.rows))

    def _distrust(self, fault: str) -> None:
        self.judgement.reference_fault = fault
        self._trust.contradicted(fault)

    async def _score_again(self, rows: Rows) -> None:
        with suppress(AuditError):
            scoring = await self._session.score_request(self._request, self._served)
            self._review_trust(scoring, rows)

    async def _regenerated(self) -> Rows:
        served = self._served
        length = min(len(served.token_ids), self.policy.reference.screening_probes)
        theirs = await self._session.regenerate(self._request, served.prompt_tokens, length)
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
            self._served = replace(served, guessed_from=0)
        return rows

    async def _tokens_by_name(self, at: int) -> dict[bytes, int]:
        """The candidate's tokens at a position, except those that servers name in different ways."""
        served, tokens = self._served, {}
        for token in (*served.rows[at], served.token_ids[at]):
            name = served.names.get(token)
            if name is None and self._candidate.tokenises:
                name = (await self._candidate.pieces(self._model, [token]))[0].encode(errors="replace")
            if name and is_whole(name) and not SPECIAL.fullmatch(name.decode()):
                tokens[name] = token
        return tokens

    def _with_bounds(self, rows: Rows) -> Rows:
        return {at: self._bounds.get(at, {}) | row for at, row in rows.items()}

    def _bound(self, row: Row, at: int, theirs: Served) -> Row:
        """A served token that a full list lacks gets the most that it can have, in the candidate's favour."""
        token = self._served.token_ids[at]
        name = self._served.names.get(token, b"").strip()
        respelled = any(theirs.names.get(each, b"").strip() == name != b"" for each in theirs.rows[at])
        if token in row or len(row) < _FULL_LIST or respelled or self._decoding.scale != 1:
            return {}
        return {token: min(min(theirs.rows[at].values()), self._served.rows[at].get(token, 0))}


def _with_ids(rows: Rows) -> Rows:
    """What can be held against scoring, which knows every token by its id and so lists no stand-in."""
    kept = {at: {token: row[token] for token in row if token < STAND_IN} for at, row in rows.items()}
    return {at: row for at, row in kept.items() if row}
