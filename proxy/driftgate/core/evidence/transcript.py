"""What a request asked for and what its client got, for the checks that look beyond logprobs."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from driftgate.core.evidence.tokens import Decoding, Sampler, Served

TEXTLESS_TOKENS = 4
"""How many tokens at the end of an honest reply may leave no text: an end token, or part of a character."""


def most_tokens_in(stops: Iterable[str]) -> int:
    """The most tokens that any one of these stop strings can span, given that a token has at least a byte."""
    return max((len(stop.encode(errors="replace")) for stop in stops), default=0)


@dataclass(frozen=True, slots=True)
class Asked:
    max_tokens: int | None = None
    """The highest of the request's length limits. Engines differ on which of them wins."""
    lowest_limit: float | None = None
    stops: tuple[str, ...] = ()
    stop_tokens: tuple[int, ...] = ()
    """The request's `stop_token_ids`."""
    passes_end: bool = False
    """The request lets the reply go on after an end token."""
    stop_may_show: bool = False
    """The request keeps its stop string in the text, or ignores it until `min_tokens`."""
    schema: Any = None
    """The JSON schema of the request's `response_format`."""
    tools: dict[str, Any] = field(default_factory=dict)
    """Each tool that may be called, with its schema."""
    strict_tools: frozenset[str] = frozenset()
    """The tools whose schemas a grammar should enforce."""
    must_call: bool = False
    named_tool: str | None = None
    one_call: bool = False
    """The request allows one tool call only, so an engine may drop the others."""
    prefill: str = ""
    """The request's final assistant message, which the reply may continue. Some engines repeat it."""
    hides_reasoning: bool = False
    is_chat: bool = True
    """False for a completion, whose text no parser reads."""


@dataclass(frozen=True, slots=True)
class Delivered:
    """One choice, as the client saw it."""

    content: str = ""
    reasoning: str = ""
    calls: tuple[tuple[str, str], ...] = ()
    """Each tool call's name and arguments."""
    finish_reason: str | None = None

    @property
    def parsed(self) -> bool:
        """Whether a parser took markup out of the text."""
        return bool(self.reasoning or self.calls)

    @property
    def text(self) -> str:
        return "".join([self.reasoning, self.content, *(name + arguments for name, arguments in self.calls)])


@dataclass(frozen=True, slots=True)
class Transcript:
    """One choice, with the reference's answers about its prompt and tokens. None marks a missing answer."""

    served: Served
    decoding: Decoding = field(default_factory=Decoding)
    asked: Asked = field(default_factory=Asked)
    delivered: Delivered | None = None
    usage: tuple[int, int] | None = None
    """The prompt's and the reply's token counts, as reported to the client."""
    listed: Served | None = None
    """`served` before its real ids were looked up. The lookup loses some alternatives, but no drawn token."""
    sampler: Sampler | None = None
    repeated_draws: frozenset[int] = frozenset()
    """Positions that may have reused an earlier draw's random numbers, and so are no new evidence."""
    enforces_calls: bool = False
    """The candidate's engine forces a required tool call to fit its schema."""
    rendered: list[int] | None = None
    """The prompt ids that the reference makes of the request."""
    counted: int | None = None
    """The prompt's length by the reference's own count.

    It is asked for only if the candidate reports a length but no ids, and that length is unexpected.
    """
    prompt_texts: tuple[str, str] | None = None
    """Where the prompts differ: the candidate's and the reference's, as text."""
    decoded: str | None = None
    """The reply's tokens up to the first guessed id, as text, special tokens included."""
    guessed: str | None = None
    """Where some ids were guessed: all the reply's tokens as text."""
    ending: str = ""
    """The text of an ordinary token that stopped the reply.

    A server may leave it out of the client's text.
    """
    plain_markers: frozenset[str] = frozenset()
    """Markup-like strings that the client did not get, and that are neither one token nor a known marker.

    No parser is known to remove them, so they may be ordinary text that was lost.
    """
    opens_thought: bool | None = None
    """Whether the prompt ends inside a reasoning block. Looked up only if the reply shows signs of one."""
    whole: bool = True
    """False if the client left first. The text may then lag behind the tokens."""
    end_tokens: dict[int, bool] = field(default_factory=dict)
    """For the tokens that were in question, whether the reference stops at them."""
    expected: Delivered | None = None
    """What the reference's parser makes of the tokens."""
    witness: Delivered | None = None
    """What the reference delivered when it wrote the same text. It is asked only if something looks wrong."""
    reference_does_it_too: bool = False
    """The reference's deliveries have the same fault that this one seems to have."""
    grammar_forbids: bool | None = None
    """For a reply that breaks its schema: whether the reference's grammar forbids that text."""
    rebuilt_from_calls: bool = False
    """The stream hid the tokens of its tool calls, and they were rebuilt from the delivered calls."""

    @property
    def written(self) -> str | None:
        """All of the reply's tokens as text, even those that were guessed."""
        return self.guessed or self.decoded

    @property
    def partly_known(self) -> bool:
        """Whether `decoded` may be only the start of what the model wrote."""
        return self.guessed is not None or self.served.dropped > 0

    @property
    def cut(self) -> bool:
        """Whether a length limit or the client's disconnecting ended the reply."""
        limit, finish = self.asked.max_tokens, self.delivered and self.delivered.finish_reason
        return finish in ("length", "repetition") or (
            limit is not None and len(self.served.token_ids) >= limit
        )

    @property
    def may_have_stopped(self) -> bool:
        """Whether one of the request's stop strings or stop tokens may have ended the reply."""
        asked, served = self.asked, self.served
        if self.decoded is None or not served.complete:
            return bool(asked.stops or asked.stop_tokens)
        text = "".join(self.decoded.split())
        in_text = any(
            "".join(stop.split()) in text if stop.strip() else stop in self.decoded for stop in asked.stops
        )
        return in_text or any(token in asked.stop_tokens for token in served.token_ids[-1:])
