"""One model's tokeniser on a server, with a cache so that each token costs at most one call."""

from collections.abc import Iterable

from driftgate.engines.capabilities import Tokenizer
from driftgate.engines.connection import Connection
from driftgate.engines.entries import is_whole

MAX_TOKENS_PER_CHARACTER = 4

_MAX_REMEMBERED = 300_000
_FEW = 4
_SEPARATOR = "~`q|"


class ModelTokenizer:
    def __init__(self, routes: Tokenizer, connection: Connection, model: str | None) -> None:
        self._routes = routes
        self._connection = connection
        self._model = model
        self._anchor: int | None = None
        self._separator: list[int] = []
        self._texts: dict[tuple[int, ...], str] = {}
        self._tokens: dict[str, int | None] = {}
        self._end_tokens: dict[int, bool] = {}
        self._keeps_spaces: bool | None = None

    async def encode(self, text: str) -> list[int]:
        return await self._routes.tokenize(self._model, text)

    async def decode(self, tokens: list[int]) -> str:
        return await self._routes.detokenize(self._model, tokens)

    async def is_end_token(self, token: int) -> bool:
        if token not in self._end_tokens:
            self._end_tokens[token] = await self._routes.stops_at(self._model, token)
        return self._end_tokens[token]

    async def token_for(self, piece: bytes) -> int | None:
        """The single token that spells `piece`, if there is one.

        Some tokenisers put a space at the start of a text, so `piece` is also tried after a line break.
        """
        if not is_whole(piece):
            return None
        text = piece.decode()
        if len(self._tokens) > _MAX_REMEMBERED:
            self._tokens.clear()
        if text not in self._tokens:
            found = None
            for before in ("", "\n"):
                last = (await self.encode(before + text))[-1:]
                if last and await self._text(tuple(last)) == text:
                    found = last[0]
                    break
            self._tokens[text] = found
        return self._tokens[text]

    async def keeps_spaces(self) -> bool:
        """Whether a token that is decoded alone keeps its leading space."""
        if self._keeps_spaces is None:
            token = await self.token_for(b" a")
            self._keeps_spaces = token is not None and await self.decode([token]) == " a"
        return self._keeps_spaces

    async def piece(self, token: int) -> str:
        """The text that one token adds."""
        return await self._text((token,))

    async def each_piece(self, tokens: Iterable[int]) -> dict[int, str]:
        """`piece` of each token. The new ones are decoded in one call, with a separator between them."""
        tokens = set(tokens)
        new = [token for token in tokens if (token,) not in self._texts]
        if len(new) > _FEW:
            self._separator = separator = self._separator or await self.encode(_SEPARATOR)
            between = await self._text(tuple(separator))
            joined = await self.decode([each for token in new for each in (*separator, token)] + separator)
            if len(texts := joined.split(_SEPARATOR)[1:-1]) == len(new):
                lead = between.removesuffix(_SEPARATOR)  # some tokenisers put a space before a text
                self._texts.update(
                    {(token,): text.removesuffix(lead) for token, text in zip(new, texts, strict=True)}
                )
        return {token: await self.piece(token) for token in tokens}

    async def pieces(self, tokens: list[int]) -> list[str]:
        """The text that each token adds. A character that spans several tokens comes with the last one."""
        await self.each_piece(tokens)
        pieces: list[str] = []
        start = 0
        for end in range(1, len(tokens) + 1):
            text = await self._text(tuple(tokens[start:end]))
            unfinished = (
                text.endswith("\ufffd") and end - start < 4 * MAX_TOKENS_PER_CHARACTER and end < len(tokens)
            )
            pieces.append("" if unfinished else text)
            start = start if unfinished else end
        return pieces

    async def _text(self, tokens: tuple[int, ...]) -> str:
        """Decode `tokens` after an anchor token, since some tokenisers drop a text's leading space."""
        if self._anchor is None:
            with self._connection.reading("/tokenize"):
                self._anchor = (await self.encode("a"))[-1]
        if len(self._texts) > _MAX_REMEMBERED:
            self._texts.clear()
        if tokens not in self._texts:
            whole = await self.decode([self._anchor, *tokens])
            self._texts[tokens] = whole.removeprefix(await self._text(())) if tokens else whole
        return self._texts[tokens]
