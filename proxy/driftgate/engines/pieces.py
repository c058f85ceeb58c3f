"""The text that each token adds, and the token that adds a text, by a server's own tokeniser."""

from collections.abc import Awaitable, Callable

MAX_TOKENS_PER_CHARACTER = 4

_MAX_REMEMBERED = 100_000


class Pieces:
    """Tokens are decoded after an anchor, since some tokenisers drop a space from the start of a text."""

    def __init__(
        self,
        tokenize: Callable[[str], Awaitable[list[int]]],
        detokenize: Callable[[list[int]], Awaitable[str]],
        anchor: int,
    ) -> None:
        self._tokenize = tokenize
        self._detokenize = detokenize
        self._anchor = anchor
        self._known: dict[tuple[int, ...], str] = {}
        self._tokens: dict[str, int | None] = {}
        self._keeps_spaces: bool | None = None

    async def token_for(self, text: str) -> int | None:
        """The token that adds just this text. Some tokenisers put a space before a text, but not a line."""
        if len(self._tokens) > _MAX_REMEMBERED:
            self._tokens.clear()
        if text not in self._tokens:
            found = None
            for before in ("", "\n"):
                last = (await self._tokenize(before + text))[-1:]
                if last and await self._text(tuple(last)) == text:
                    found = last[0]
                    break
            self._tokens[text] = found
        return self._tokens[text]

    async def keeps_spaces(self) -> bool:
        """Whether a token that is decoded alone keeps its leading space."""
        if self._keeps_spaces is None:
            token = await self.token_for(" a")
            self._keeps_spaces = token is not None and await self._detokenize([token]) == " a"
        return self._keeps_spaces

    async def of(self, tokens: list[int]) -> list[str]:
        """A character of several tokens comes with the last of them, and the others add nothing."""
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
        if len(self._known) > _MAX_REMEMBERED:
            self._known.clear()
        if tokens not in self._known:
            whole = await self._detokenize([self._anchor, *tokens])
            self._known[tokens] = whole.removeprefix(await self._text(())) if tokens else whole
        return self._known[tokens]
