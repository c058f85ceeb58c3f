"""One step of continuous batching: a token for each decoding sequence, and a chunk of prefill."""

import numpy as np

from driftgate.lab.cache import PrefixCache
from driftgate.lab.llama import Llama
from driftgate.lab.numerics import Array
from driftgate.lab.sampling import Draft
from driftgate.lab.sequence import Output, Sequence

PREFILL_TOKENS_PER_STEP = 256
LEAKED_POSITIONS = 4


class Runner:
    """A model and the prefix cache that it filled. Only the compute thread calls `step`."""

    def __init__(self, model: Llama, speculative: bool = False) -> None:
        self.model = model
        self._speculative = speculative
        self._prefixes = PrefixCache()

    def step(self, sequences: list[Sequence]) -> list[tuple[Sequence, Output]]:
        """Advance the sequences, oldest first. Prefill gives no output; an accepted draft gives two."""
        chunks = self._plan(sequences)
        drafts = self._draft(sequences)
        for sequence, draft in drafts.items():
            chunks[sequence].append(draft.token)
        _leak([sequence for sequence in sequences if sequence.faults.batch_leak and sequence.generated])

        states = self.model.forward([(tokens, sequence.cache) for sequence, tokens in chunks.items()])
        last_states = {}
        for sequence, new in zip(chunks, states, strict=True):
            if sequence.scorer and not sequence.generated:
                sequence.scorer.feed(sequence.cache.length - len(new), new, self.model.logits)
            if sequence.cache.length >= len(sequence.tokens):
                last_states[sequence] = _overflow(sequence, new if sequence in drafts else new[-1:])
        if not last_states:
            return []

        outputs = []
        with np.errstate(invalid="ignore"):
            logits = iter(self.model.logits(np.concatenate(list(last_states.values()))))
        for sequence in last_states:
            if not sequence.generated:
                sequence.created_cache_tokens = self._store(sequence)
            proposed = drafts.get(sequence)
            output = sequence.advance(next(logits), proposed)
            if proposed:
                after_draft = next(logits)
                if output.token != proposed.token:
                    sequence.cache.length -= 1
                elif not output.finish_reason:
                    outputs.append((sequence, output))
                    output = sequence.advance(after_draft)
            outputs.append((sequence, output))
            if output.finish_reason and sequence.generated > 1 and not sequence.leaked_into:
                self._store(sequence)
        return outputs

    def _draft(self, sequences: list[Sequence]) -> dict[Sequence, Draft]:
        """Draft one token for each decoding sequence that speculates and may still generate two more."""
        drafting = [
            sequence
            for sequence in sequences
            if (self._speculative or sequence.faults.biased_acceptance)
            and 0 < sequence.generated < sequence.job.max_tokens - 1
        ]
        if not drafting:
            return {}
        logits = self.model.draft_logits([sequence.tokens[-1] for sequence in drafting])
        return {sequence: sequence.propose(row) for sequence, row in zip(drafting, logits, strict=True)}

    def _plan(self, sequences: list[Sequence]) -> dict[Sequence, list[int]]:
        chunks = {}
        budget = PREFILL_TOKENS_PER_STEP
        for sequence in sequences:
            if sequence.generated:
                chunks[sequence] = sequence.tokens[-1:]
            elif budget:
                cache = sequence.cache
                if not cache.length and sequence.reads_prefix_cache:
                    # The last token is always computed, since its state gives the first logits.
                    self._prefixes.restore(
                        sequence.salt, sequence.tokens[:-1], cache, sequence.faults.stale_blocks
                    )
                    sequence.cached_tokens = cache.length
                chunks[sequence] = sequence.tokens[cache.length : cache.length + budget]
                budget -= len(chunks[sequence])
        return chunks

    def _store(self, sequence: Sequence) -> int:
        return self._prefixes.store(sequence.salt, sequence.tokens, sequence.cache)


def _leak(decoding: list[Sequence]) -> None:
    """Give each sequence the newest keys and values of another request, as if their slots collided."""
    sources = {}
    for sequence in decoding:
        if other := next((other for other in decoding if other.request != sequence.request), None):
            count = min(LEAKED_POSITIONS, sequence.cache.length, other.cache.length)
            sources[sequence] = count, other.cache.newest(count).copy()
    for sequence, (count, states) in sources.items():
        sequence.cache.newest(count)[:] = states
        sequence.leaked_into = True


def _overflow(sequence: Sequence, states: Array) -> Array:
    """Apply the `nan_after` fault to `states`, the final hidden states for the reply's next tokens."""
    if sequence.faults.nan_after is not None:
        states[max(0, sequence.faults.nan_after - sequence.generated) :] = np.inf
    return states
