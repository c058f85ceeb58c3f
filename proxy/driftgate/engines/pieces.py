"""The text that each token adds, by a server's own detokeniser."""

from collections.abc import Awaitable, Callable

MAX_TOKENS_PER_CHARACTER = 4

_MAX_REMEMBERED = 100_000


class Pieces:
    """Tokens are decoded after an anchor, since some tokenisers drop a space from the start of a text."""

    def __init__(self, detokenize: Callable[[list[int]], Awaitable[str]], anchor: int) -> None:
        self._detokenize = detokenize
        self._anchor = anchor
        self._known: dict[tuple[int, ...], str] = {}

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
