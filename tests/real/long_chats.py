"""Conversations that share a system prompt of about 6,000 of the test model's tokens. Model-written."""

import random

from tests.real.process import SERVED_NAME
from tests.real.traffic import TOPICS

CONTEXT = 8192
_PLACES = ("harbour", "library", "market", "station", "school", "museum", "valley", "workshop")
_EVENTS = ("a lecture on", "a quarrel about", "a new book about", "an exhibition of", "a film about")


def notes(rng, count):
    """Each note has about 17 tokens."""
    return " ".join(
        f"On day {rng.randrange(10, 99)}, the {rng.choice(_PLACES)} had {rng.choice(_EVENTS)} "
        f"{rng.choice(TOPICS)} and {rng.choice(TOPICS)}."
        for _ in range(count)
    )


class Conversation:
    def __init__(self, seed, reply_tokens, opening_notes=364):
        self._rng, self._reply_tokens = random.Random(seed), reply_tokens
        system = f"You keep a town's diary. {notes(random.Random(0), opening_notes)}"
        self._turns = [{"role": "system", "content": system}]

    def next_request(self):
        """Greedy and sampled steps take turns."""
        asked = f"{notes(self._rng, 4)} Tell me at length about {self._rng.choice(TOPICS)}."
        self._turns.append({"role": "user", "content": asked})
        body = {"model": SERVED_NAME, "messages": list(self._turns), "max_tokens": self._reply_tokens}
        return body | {"temperature": 0.8 * (len(self._turns) // 2 % 2)}

    def answered(self, reply):
        self._turns.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
