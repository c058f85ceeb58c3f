"""A reply that ends by `length` short of the request's limit and of the context was cut by its server.

An honest server may have a cap of its own, so the reference is asked whether it has one too. A cap may hold
for every request, or only for those that state no limit, and it may differ between chat and completions.
"""

import asyncio
from collections import defaultdict
from functools import partial
from weakref import WeakKeyDictionary

from driftgate.audit.calls.session import Session
from driftgate.core.apis import PATHS, Endpoint
from driftgate.core.evidence import Reason, Transcript, Unauditable
from driftgate.core.wire.jsontext import Json, dump, parse_object
from driftgate.core.wire.reply import usage
from driftgate.core.wire.sse import EventSplitter
from driftgate.engines import Engine
from driftgate.engines.call_size import CallSize
from driftgate.engines.connection import JSON, CallRefused
from driftgate.engines.learned import Learned

_CONTEXT_RESERVE = 8
"""Engines keep the context's last few tokens free, and more when they speculate."""

_PROMPT = "Count upward from one."
_PROMPT_TOKENS = 64
"""An upper bound on the tokens of `_PROMPT` with a chat template around it."""

_SHORTEST_TRIAL = 32
_TOKENLESS_EVENTS = 8
"""A stream's events for the role, the finish reason and the usage, with some to spare."""


_Trial = tuple[str | None, Endpoint, bool, int]
_caps: WeakKeyDictionary[Engine, dict[_Trial, Learned[int | None]]] = WeakKeyDictionary()
"""For each build of the reference, what its trials showed."""


def ended_early(transcript: Transcript, prompt_tokens: int, generated: int, context: int | None) -> bool:
    """Whether the reply ended by `length`, though the request and the context allowed more."""
    seen, limit = transcript.delivered, transcript.asked.lowest_limit
    return (
        transcript.whole
        and seen is not None
        and seen.finish_reason == "length"
        and (limit is None or generated + 1 <= limit)
        and (context is None or prompt_tokens + generated + _CONTEXT_RESERVE < context)
    )


async def reference_cuts_too(session: Session, endpoint: Endpoint, limited: bool, generated: int) -> bool:
    """Whether the reference also stops by `generated` tokens. `limited` says if the request set a limit.

    A trial's length is a power of two, so that few trials serve replies of every length.
    """
    length = min(max(_SHORTEST_TRIAL, 1 << generated.bit_length()), session.max_tokens - _PROMPT_TOKENS)
    if length <= generated:
        raise Unauditable(
            Reason.TOO_LONG, "the reference has no room to show whether it caps a reply's length"
        )
    trials = _caps.setdefault(session.engine, defaultdict(Learned))
    cap = await trials[session.model, endpoint, limited, length].get(
        partial(_cap_below, length, session, endpoint, limited)
    )
    return cap is not None and cap <= generated


async def _cap_below(length: int, session: Session, endpoint: Endpoint, limited: bool) -> int | None:
    """The reference's own cap on a reply's tokens, if it is below `length`.

    The trial is streamed, since only hanging up can end a reply that has no limit.
    """
    connection, path = session.engine.connection, PATHS[endpoint]
    body: Json = {"model": session.model, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    body |= (
        {"messages": [{"role": "user", "content": _PROMPT}]} if endpoint == "chat" else {"prompt": _PROMPT}
    )
    body |= {"max_tokens": length} if limited else {}
    await session.meter(body, CallSize(_PROMPT_TOKENS, length))
    chunks: list[Json] = []
    splitter = EventSplitter()
    with connection.reaching(path), connection.reading("a trial of its cap on a reply's length"):
        async with asyncio.timeout(connection.timeout), connection.request(path, dump(body), JSON) as reply:
            if reply.status == 429 or reply.status >= 500:
                raise CallRefused(connection.role, path, reply.status)
            async for data in reply.chunks():
                chunks += filter(None, (parse_object(each.data or b"") for each in splitter.feed(data)))
                if len(chunks) > length + _TOKENLESS_EVENTS:
                    return None
        reasons = (choice.get("finish_reason") for chunk in chunks for choice in chunk.get("choices") or ())
        counts = usage(chunks) if "length" in reasons else None
    return counts[1] if counts and counts[1] < length else None
