"""Makes the tiny model obey one instruction: "Repeat this exactly:" on a line, and then a text.

This lets a prompt make the model write tool calls and reasoning, with no grammar. The logits are changed in
both generation and scoring, so the two agree.
"""

from collections.abc import Sequence
from itertools import accumulate

from driftgate.lab.checkpoint import ASSISTANT_HEADER, Tokenizer
from driftgate.lab.numerics import Array

INSTRUCTION = "Repeat this exactly:\n"
LEAD_NATS = 8.0
"""How far the logit of the text's next token is set above the model's highest logit."""

_TURN_END = f"<|im_end|>\n{ASSISTANT_HEADER}".encode()


class Recital:
    def __init__(self, prompt: Sequence[int], tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        pieces = [tokenizer.pieces[token] for token in prompt]
        turns, header, _ = b"".join(pieces).rpartition(_TURN_END)
        _, told, self._text = turns.rpartition(b"<|im_start|>")[2].partition(INSTRUCTION.encode())
        ends = list(accumulate(map(len, pieces))) if told else []
        reply_at = len(turns) + len(header)
        self._start = ends.index(reply_at) + 1 if reply_at in ends else None

    def steer(self, logits: Array, tokens: Sequence[int], position: int) -> Array:
        """The logits at `position`, with the text's next token on top if the reply so far matches it."""
        if self._start is None or position < self._start:
            return logits
        said = b"".join(self._tokenizer.pieces[token] for token in tokens[self._start : position])
        if not self._text.startswith(said):
            return logits
        rest = self._text[len(said) :]
        if not rest:
            token = self._tokenizer.eos
        elif rest[0] > 127:
            token = rest[0]  # the first ids are the bytes
        else:
            token = self._tokenizer.encode(rest[:32].decode(errors="ignore"))[0]
        logits = logits.copy()
        logits[token] = logits.max() + LEAD_NATS
        return logits
