"""One choice of one request: what it asks for, how far it has come, and when it ends."""

from dataclasses import dataclass

import numpy as np

from driftgate.lab.cache import KVCache
from driftgate.lab.checkpoint import ASSISTANT_HEADER, Tokenizer
from driftgate.lab.config import Faults
from driftgate.lab.grammar import Matcher, Pattern
from driftgate.lab.numerics import Array, log_softmax
from driftgate.lab.recital import Recital
from driftgate.lab.sampling import Draft, Sampler, Sampling
from driftgate.lab.scoring import EXCLUDED, PromptScorer, Row, read_row, reply_start
from driftgate.lab.text import ReplyText

STUCK_AFTER = 4
EARLY_STOP_AFTER = 8


@dataclass(frozen=True)
class Job:
    prompt: list[int]
    sampling: Sampling
    max_tokens: int
    min_tokens: int = 0
    ignore_eos: bool = False
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    keep_stop: bool = False
    keep_specials: bool = False
    logprobs: int | None = None
    logprob_token_ids: tuple[int, ...] = ()
    prompt_logprobs: int | None = None
    cache_salt: str | None = None
    pattern: "Pattern | None" = None


@dataclass(frozen=True)
class Prefill:
    rows: list[Row] | None
    cached_tokens: int
    created_cache_tokens: int


@dataclass(frozen=True)
class Output:
    """One generated token of the choice numbered `index`."""

    index: int
    token: int
    text: str
    row: Row | None
    finish_reason: str | None
    stop_reason: str | int | None
    prefill: Prefill


class Sequence:
    def __init__(
        self,
        index: int,
        job: Job,
        tokenizer: Tokenizer,
        cache: KVCache,
        faults: Faults,
        earlier_requests: int,
        recites: bool = False,
    ) -> None:
        self.job = job
        self.faults = faults
        self.request = earlier_requests
        """The request's serial number, which all its choices share."""
        self.leaked_into = False
        self.tokens = list(job.prompt)
        self.cache = cache
        self.salt = None if faults.ignore_salt else job.cache_salt
        self.reads_prefix_cache = job.prompt_logprobs is None or faults.ignore_salt
        self.cached_tokens = 0
        self.created_cache_tokens = 0
        self._recital = Recital(job.prompt, tokenizer) if recites else None
        self.scorer = _scorer(job, tokenizer, faults, earlier_requests, self._recital)
        self._index = index
        self._tokenizer = tokenizer
        self._sampler = Sampler(job.sampling, job.prompt, faults)
        self._text = ReplyText(job.stop, job.keep_stop, faults)
        self._end_tokens = {
            *job.stop_token_ids,
            *(() if job.ignore_eos or faults.ignore_eos_token else (tokenizer.eos,)),
        }
        self._matcher = (
            None if job.pattern is None or faults.ignore_schema else Matcher(job.pattern, tokenizer)
        )
        self._last_logits: Array | None = None

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.job.prompt)

    def propose(self, draft_logits: Array) -> Draft:
        return self._sampler.propose(self._masked(draft_logits), self._banned)

    def advance(self, logits: Array, draft: Draft | None = None) -> Output:
        """Draw the next token."""
        may_stop = self.generated >= self.job.min_tokens
        if self.faults.stuck_token and self.generated >= STUCK_AFTER and self._last_logits is not None:
            # As if the buffers for the logits and the drawn token were no longer updated.
            logits, token = self._last_logits, self.tokens[-1]
        else:
            if self._recital:
                logits = self._recital.steer(logits, self.tokens, len(self.tokens))
            logits = self._masked(logits)
            token = self._sampler.draw(logits, self._banned, draft)
        row = self._row(logits, token)
        self._last_logits = logits
        self.tokens.append(token)
        if self._matcher:
            self._matcher.accept(token)
        finish_reason, stop_reason = self._write(token, may_stop)
        text = self._text.release(finished=finish_reason is not None)
        prefill = Prefill(
            self.scorer.rows if self.scorer else None, self.cached_tokens, self.created_cache_tokens
        )
        return Output(self._index, token, text, row, finish_reason, stop_reason, prefill)

    @property
    def _banned(self) -> set[int]:
        return self._end_tokens if self.generated < self.job.min_tokens else set()

    def _masked(self, logits: Array) -> Array:
        return np.where(self._matcher.allowed(), logits, -np.inf) if self._matcher else logits

    def _row(self, logits: Array, token: int) -> Row | None:
        if self.job.logprobs is None:
            return None
        if self.faults.shifted_logprobs and self._last_logits is not None:
            logits = self._last_logits
        logprobs = log_softmax(logits)
        if self._matcher:
            logprobs = np.maximum(logprobs, EXCLUDED)
        row = read_row(logprobs, token, self.job.logprobs, self.job.logprob_token_ids)
        if self.faults.zero_logprobs and self.generated:
            return Row(dict.fromkeys(row.logprobs, 0.0), row.ranks)
        return row

    def _write(self, token: int, may_stop: bool) -> tuple[str | None, str | int | None]:
        """Add a token to the text, and return the finish reason and stop reason that it gives."""
        job, ends = self.job, token in self._end_tokens
        hidden = (ends and not job.keep_stop) or (token in self._tokenizer.specials and not job.keep_specials)
        if stop := self._text.push(b"" if hidden else self._tokenizer.pieces[token], may_stop):
            return "stop", stop
        if ends:
            return "stop", None if token == self._tokenizer.eos else token
        if self.generated >= job.max_tokens:
            return "length", None
        retired = self.faults.early_stop and may_stop and self.generated >= EARLY_STOP_AFTER
        return "stop" if retired else None, None


def _scorer(
    job: Job, tokenizer: Tokenizer, faults: Faults, earlier_requests: int, recital: Recital | None
) -> PromptScorer | None:
    if job.prompt_logprobs is None:
        return None
    offset_from = None
    if faults.scoring_offset_after is not None and earlier_requests >= faults.scoring_offset_after:
        offset_from = reply_start(job.prompt, tokenizer.encode(ASSISTANT_HEADER))
    return PromptScorer(job.prompt, job.prompt_logprobs, faults.scoring_shift, offset_from, recital)
