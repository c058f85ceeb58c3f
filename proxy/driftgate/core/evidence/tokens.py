"""A served reply's tokens, and each server's logprobs for them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Self

import numpy as np
from numpy.typing import NDArray

from driftgate.core.evidence.penalties import Penalties

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

Row = dict[int, float]
"""One server's finite logprobs at one position, by token id. Empty if it reported none."""


def top(row: Row, count: int) -> Row:
    return dict(sorted(row.items(), key=lambda entry: -entry[1])[:count])


def likeliest(row: Row) -> int:
    return max(row, key=row.__getitem__)


def mass(row: Row) -> float:
    return math.fsum(map(math.exp, row.values()))


@dataclass(frozen=True, slots=True)
class Sampler:
    """The sampler settings that a reply was drawn under. It is built only if all of them are known."""

    temperature: float
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    observed: bool = False
    """driftgate, not the client, asked for the logprobs, so each row lists the four best tokens."""
    temperature_last: bool = False
    """The engine applies top-p and min-p to the raw distribution, and only then the temperature."""
    listed: int = 0
    """For the `surprise` check: how many of the likeliest tokens the reference lists in a row."""


@dataclass(frozen=True, slots=True)
class Decoding:
    """How a request asked for its tokens to be picked. A new field would break stored recordings."""

    greedy: bool = False
    steered: bool = False
    """A penalty, bias or grammar may have changed which token was picked."""
    masked: bool = False
    """The candidate's logprobs may be renormalised over the tokens that a grammar allows."""
    exotic: bool = False
    """The request has an option whose effect driftgate does not know."""
    temperature: float | None = None
    """None if the request does not state one."""
    scale: float | None = 1.0
    """What the candidate divided its logits by before it took logprobs. None if that is not known."""


@dataclass(frozen=True, slots=True)
class Served:
    """One choice of a reply, as the candidate reported it."""

    index: int
    prompt_ids: list[int]
    """Empty if the candidate does not report them."""
    token_ids: list[int]
    rows: list[Row]
    non_finite: tuple[int, ...] = ()
    """Positions at which the candidate reported NaN."""
    guessed_from: int | None = None
    """The first position whose id was inferred and could be wrong. Nothing from there on is a violation."""
    dropped: int = 0
    """How many tokens were cut from the end, because their ids are unknown or the reply is over a cap."""
    misaligned: tuple[int, ...] = ()
    """Positions whose logprob the candidate gave for another token than the one it served."""
    complete: bool = True
    """Whether these are known to be all the tokens that were generated."""
    may_go_unreported: frozenset[int] = frozenset()
    """Tokens in the top lists for which the engine might have given no logprob entry, had they been drawn."""
    names: Mapping[int, bytes] = field(default_factory=dict)
    """Token bytes by id: for every made-up id (`stand_in`), and for real ids whose bytes were reported."""
    true_ids: list[int] | None = None
    """The reply's ids, if reported separately from the rows. The rows may then cover only some of them."""
    prompt_count: int = 0
    """The prompt's length by the candidate's own count, where its ids are missing."""
    steered_from: int | None = None
    """The first position at which a grammar may have ruled tokens out."""
    masked_from: int = 0
    """If `Decoding.masked`, the first position whose logprobs may be renormalised."""
    rows_show_grammar: bool = False
    """The engine is known to list only the tokens that its grammar allowed."""
    after_gap: Mapping[int, tuple[int, Row]] = field(default_factory=dict)
    """By position, the token and row of each entry that follows a stretch of unreported tokens."""
    generated: int = 0
    """How many tokens the engine says that it generated, if it does not report them all."""
    penalties: Penalties = field(default_factory=Penalties)
    """The request's penalties, which the checks allow for. They then do not count as `Decoding.steered`."""
    sampler: Sampler | None = None
    """Set if the candidate gave no logprobs, so that its draws are tested against the reference's."""
    unjudged: frozenset[int] = frozenset()
    """Positions that no check may use, such as the guessed markup of a reply that was rebuilt from text."""
    in_strings: frozenset[int] = frozenset()
    """Positions inside a JSON string, where a grammar may have ruled out line breaks and special tokens."""

    @property
    def prompt_tokens(self) -> int:
        return len(self.prompt_ids) or self.prompt_count

    @property
    def certain(self) -> int:
        """How many of the first tokens are known for sure."""
        return len(self.token_ids) if self.guessed_from is None else self.guessed_from

    def first(self, count: int) -> Self:
        """The choice cut to its first `count` tokens."""
        return replace(
            self,
            token_ids=self.token_ids[:count],
            rows=self.rows[:count],
            complete=self.complete and count >= len(self.token_ids),
            dropped=self.dropped + max(0, len(self.token_ids) - count),
            guessed_from=self.guessed_from if self.certain < count else None,
        )


@dataclass(frozen=True, slots=True)
class Reply:
    """Everything that the candidate served for one request."""

    choices: list[Served]
    decoding: Decoding
    cached_tokens: int | None
    usage: tuple[int, int] | None = None


@dataclass(frozen=True, slots=True)
class Scores:
    """One server's rows as flat arrays: entry i gives `logprobs[i]` to token `ids[i]` in row `rows[i]`."""

    served: Floats
    """Per row, the served token's logprob, or NaN where this server did not give it."""
    rows: Ints
    ids: Ints
    logprobs: Floats

    @classmethod
    def of(cls, rows: Sequence[Row], token_ids: Sequence[int]) -> Self:
        served = [row.get(token, np.nan) for row, token in zip(rows, token_ids, strict=True)]
        return cls(
            served=np.array(served, dtype=np.float64),
            rows=np.repeat(np.arange(len(rows)), np.fromiter(map(len, rows), dtype=np.int64)),
            ids=np.fromiter(chain.from_iterable(rows), dtype=np.int64),
            logprobs=np.fromiter(chain.from_iterable(map(dict.values, rows)), dtype=np.float64),
        )

    def row(self, index: int) -> Row:
        within = self.rows == index
        return dict(zip(self.ids[within].tolist(), self.logprobs[within].tolist(), strict=True))

    def best(self) -> Floats:
        """Per row, the highest logprob."""
        best = np.full(len(self.served), -np.inf)
        np.maximum.at(best, self.rows, self.logprobs)
        return best

    def ranked(self, count: int) -> tuple[Ints, Floats]:
        """Per row, the best `count` ids and their logprobs, padded with -1 and minus infinity."""
        order = np.lexsort((-self.logprobs, self.rows))
        ranks = np.arange(len(order)) - np.searchsorted(self.rows, self.rows)
        kept, shape = ranks < count, (len(self.served), count)
        ids, logprobs, places = np.full(shape, -1), np.full(shape, -np.inf), (self.rows[kept], ranks[kept])
        ids[places], logprobs[places] = self.ids[order[kept]], self.logprobs[order[kept]]
        return ids, logprobs


@dataclass(frozen=True, slots=True)
class Evidence:
    """Both servers' rows, side by side, at the positions of one choice that the reference was asked about."""

    positions: Ints
    token_ids: list[int]
    """The whole choice, even if only some positions were probed."""
    candidate: Scores
    reference: Scores
    decoding: Decoding
    steered_from: int | None = None
    masked_from: int = 0
    rows_show_grammar: bool = False
    sampler: Sampler | None = None
    certain: float = math.inf
    pieces: Mapping[int, bytes] = field(default_factory=dict)

    @classmethod
    def of(cls, served: Served, reference: Mapping[int, Row], decoding: Decoding) -> Self:
        positions = sorted(reference)
        token_ids = [served.token_ids[at] for at in positions]
        return cls(
            positions=np.array(positions, dtype=np.int64),
            token_ids=served.token_ids,
            candidate=Scores.of([served.rows[at] for at in positions], token_ids),
            reference=Scores.of([reference[at] for at in positions], token_ids),
            decoding=decoding,
            steered_from=served.steered_from,
            masked_from=served.masked_from,
            rows_show_grammar=served.rows_show_grammar,
            sampler=served.sampler,
            certain=served.certain,
            pieces=served.names,
        )

    @property
    def masked(self) -> NDArray[np.bool_]:
        """Per row, whether the candidate's logprobs may be renormalised over the tokens that were allowed."""
        return (self.positions >= self.masked_from) & self.decoding.masked

    def shared(self) -> tuple[Ints, Floats, Floats]:
        """For each token that both servers list in a row: the row, and the two logprobs, reference first."""
        p, q = self.reference, self.candidate
        _, in_p, in_q = np.intersect1d(
            p.rows << 32 | p.ids, q.rows << 32 | q.ids, assume_unique=True, return_indices=True
        )
        return p.rows[in_p], p.logprobs[in_p], q.logprobs[in_q]
