"""One step of continuous batching: a token for each decoding sequence, and a chunk of prefill."""

import numpy as np

from driftgate.lab.cache import PrefixCache
from driftgate.lab.llama import Llama
from driftgate.lab.sequence import Output, Sequence

PREFILL_TOKENS_PER_STEP = 256


class Runner:
    """A model and the prefix cache that it filled. Only the compute thread calls `step`."""

    def __init__(self, model: Llama) -> None:
        self.model = model
        self._prefixes = PrefixCache()

    def step(self, sequences: list[Sequence]) -> dict[Sequence, Output]:
        """Advance the sequences, oldest first. Those still in prefill give no output."""
        chunks = self._plan(sequences)
        states = self.model.forward([(tokens, sequence.cache) for sequence, tokens in chunks.items()])
        last_states = {}
        for sequence, new in zip(chunks, states, strict=True):
            if sequence.scorer and not sequence.generated:
                sequence.scorer.feed(sequence.cache.length - len(new), new, self.model.logits)
            if sequence.cache.length == len(sequence.tokens):
                last_states[sequence] = new[-1]
        if not last_states:
            return {}

        outputs = {}
        logits = self.model.logits(np.stack(list(last_states.values())))
        for sequence, row in zip(last_states, logits, strict=True):
            if not sequence.generated:
                sequence.created_cache_tokens = self._store(sequence)
            outputs[sequence] = sequence.advance(row)
            if outputs[sequence].finish_reason and sequence.generated > 1:
                self._store(sequence)
        return outputs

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
                    self._prefixes.restore(sequence.salt, sequence.tokens[:-1], cache)
                    sequence.cached_tokens = cache.length
                chunks[sequence] = sequence.tokens[cache.length : cache.length + budget]
                budget -= len(chunks[sequence])
        return chunks

    def _store(self, sequence: Sequence) -> int:
        return self._prefixes.store(sequence.salt, sequence.tokens, sequence.cache)
