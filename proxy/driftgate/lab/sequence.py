"""One choice of one request: what it asks for, how far it has come, and when it ends."""

from dataclasses import dataclass

from driftgate.lab.cache import KVCache
from driftgate.lab.checkpoint import ASSISTANT_HEADER, Tokenizer
from driftgate.lab.config import Faults
from driftgate.lab.numerics import Array, log_softmax
from driftgate.lab.sampling import Sampler, Sampling
from driftgate.lab.scoring import PromptScorer, Row, read_row, reply_start
from driftgate.lab.text import ReplyText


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
    ) -> None:
        self.job = job
        self.tokens = list(job.prompt)
        self.cache = cache
        self.salt = None if faults.ignore_salt else job.cache_salt
        self.reads_prefix_cache = job.prompt_logprobs is None or faults.ignore_salt
        self.cached_tokens = 0
        self.created_cache_tokens = 0
        self.scorer = _scorer(job, tokenizer, faults, earlier_requests)
        self._index = index
        self._tokenizer = tokenizer
        self._sampler = Sampler(job.sampling, job.prompt)
        self._text = ReplyText(job.stop, job.keep_stop)
        self._end_tokens = {*job.stop_token_ids, *(() if job.ignore_eos else (tokenizer.eos,))}

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.job.prompt)

    def advance(self, logits: Array) -> Output:
        """Draw the next token."""
        job = self.job
        may_stop = self.generated >= job.min_tokens
        token = self._sampler.draw(logits, banned=() if may_stop else self._end_tokens)
        self.tokens.append(token)
        finish_reason, stop_reason = self._write(token, may_stop)
        row = None
        if job.logprobs is not None:
            row = read_row(log_softmax(logits), token, job.logprobs, job.logprob_token_ids)
        text = self._text.release(finished=finish_reason is not None)
        prefill = Prefill(
            self.scorer.rows if self.scorer else None, self.cached_tokens, self.created_cache_tokens
        )
        return Output(self._index, token, text, row, finish_reason, stop_reason, prefill)

    def _write(self, token: int, may_stop: bool) -> tuple[str | None, str | int | None]:
        """Add a token to the text, and return the finish reason and stop reason that it gives."""
        job, ends = self.job, token in self._end_tokens
        hidden = (ends and not job.keep_stop) or (token in self._tokenizer.specials and not job.keep_specials)
        if stop := self._text.push(b"" if hidden else self._tokenizer.pieces[token], may_stop):
            return "stop", stop
        if ends:
            return "stop", None if token == self._tokenizer.eos else token
        return "length" if self.generated >= job.max_tokens else None, None


def _scorer(job: Job, tokenizer: Tokenizer, faults: Faults, earlier_requests: int) -> PromptScorer | None:
    if job.prompt_logprobs is None:
        return None
    offset_from = None
    if faults.scoring_offset_after is not None and earlier_requests >= faults.scoring_offset_after:
        offset_from = reply_start(job.prompt, tokenizer.encode(ASSISTANT_HEADER))
    return PromptScorer(job.prompt, job.prompt_logprobs, faults.scoring_shift, offset_from)
