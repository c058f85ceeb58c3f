"""Rows of logprobs in vLLM's three layouts: chat, completions and `prompt_logprobs`."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

from driftgate.lab.checkpoint import Tokenizer
from driftgate.lab.scoring import Row
from driftgate.lab.text import Utf8Stream

Json = dict[str, Any]


class LogprobWriter:
    """Writes one choice's rows, in order.

    A token's text depends on the tokens before it. One that ends inside a UTF-8 character has empty text,
    and the token that completes the character carries all of it.
    """

    def __init__(self, tokenizer: Tokenizer, as_ids: bool = False) -> None:
        self._pieces = tokenizer.pieces
        self._as_ids = as_ids
        self._utf8 = Utf8Stream()
        self._offset = 0

    def chat(self, rows: Iterable[Row], limit: int | None) -> Json:
        """The sampled token is listed first. If it is outside the top k, a `limit` of k drops rank k."""
        content = []
        for row in rows:
            texts = self._texts(row)
            labels = self._labels(texts)
            top = [
                {"token": labels[token], "logprob": logprob, "bytes": list(labels[token].encode())}
                for token, logprob in row.logprobs.items()
            ]
            content.append(top[0] | {"bytes": list(texts[row.token].encode()), "top_logprobs": top[:limit]})
        return {"content": content}

    def completion(self, rows: Iterable[Row], limit: int | None, first_token: int | None = None) -> Json:
        """`first_token` opens an echoed prompt, and has no row."""
        columns: Json = {"text_offset": [], "token_logprobs": [], "tokens": [], "top_logprobs": []}

        def add(label: str, logprob: float | None, top: dict[str, float] | None) -> None:
            for column, value in zip(columns.values(), (self._offset, logprob, label, top), strict=True):
                column.append(value)
            self._offset += len(label)

        if first_token is not None:
            text = self._utf8.push(self._pieces[first_token])
            add(self._labels({first_token: text})[first_token], None, None)
        for row in rows:
            labels = self._labels(self._texts(row))
            top = {labels[token]: logprob for token, logprob in islice(row.logprobs.items(), limit)}
            add(labels[row.token], row.logprobs[row.token], top)
        return columns

    def prompt(self, first_token: int, rows: Iterable[Row]) -> list[Json | None]:
        self._utf8.push(self._pieces[first_token])
        entries: list[Json | None] = [None]
        for row in rows:
            entries.append(
                {
                    str(token): {
                        "logprob": row.logprobs[token],
                        "rank": row.ranks[token],
                        "decoded_token": text,
                    }
                    for token, text in self._texts(row).items()
                }
            )
        return entries

    def _texts(self, row: Row) -> dict[int, str]:
        texts = {token: self._utf8.peek(self._pieces[token]) for token in row.logprobs}
        self._utf8.push(self._pieces[row.token])
        return texts

    def _labels(self, texts: dict[int, str]) -> dict[int, str]:
        return {token: f"token_id:{token}" for token in texts} if self._as_ids else texts
