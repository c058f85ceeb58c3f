"""Scoring only a reply, after a cached prompt, as vLLM's V2 model runner can under `--enable-scale-out`."""

import base64
import io
import time
from collections.abc import Awaitable, Callable

import numpy as np

from driftgate.core.wire.jsontext import Json
from driftgate.engines.capabilities import NOT_ALIGNED, Scoring
from driftgate.engines.connection import CallRefused, Connection
from driftgate.engines.rows import make_row

PATH = "/inference/v1/generate"
RETRY_SECONDS = 600

_Call = Callable[[str, Json, int], Awaitable[Json]]


class ReplyScoringRoute:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._refused_until = 0.0

    async def score(
        self, call: _Call, model: str | None, prompt: list[int], wanted: list[list[int]], salt: str
    ) -> Scoring | None:
        """None if the server refuses, or gives no scores, which happens if the reply is in its cache too."""
        if time.monotonic() < self._refused_until:
            return None
        sampling = {"max_tokens": 1, "temperature": 0, "skip_reading_prefix_cache": False}
        sampling_for_reply = {"prompt_logprob_start": len(prompt) - 1, "prompt_logprob_token_ids": wanted}
        body = {"model": model, "token_ids": prompt + [ids[0] for ids in wanted], "cache_salt": salt}
        try:
            answer = await call(PATH, body | {"sampling_params": sampling | sampling_for_reply}, 0)
        except CallRefused as refusal:
            if refusal.status == 429 or refusal.status in (502, 503, 504):
                raise
            self._refused_until = time.monotonic() + RETRY_SECONDS
            return None
        if not (encoded := answer.get("prompt_token_id_logprobs")):
            return None
        with self._connection.reading("a scoring call"):
            table = np.lib.format.read_array(io.BytesIO(base64.b64decode(encoded)), allow_pickle=False)
            scores = zip(wanted, table.tolist(), strict=False)
            rows = [make_row(zip(ids, values, strict=False), ids[0]) for ids, values in scores]
        if len(table) != len(wanted) or any(ids[0] not in row for ids, row in zip(wanted, rows, strict=True)):
            return Scoring([], NOT_ALIGNED)
        return Scoring(rows, lists_best=False)
