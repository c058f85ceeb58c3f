"""What special tokens, reasoning and tool calls look like in a model's text, across model families."""

import re
from collections.abc import Iterable

SPECIAL = re.compile(r"<[^<>]{1,60}>|\[[\w/]{1,60}\]")
"""What special tokens look like. Engines leave them out of the text, and parsers act on them."""

MARKER = re.compile(r"<[|\uff5c][^<>\ufffd]{1,60}>|<[^<>\s\ufffd]{1,60}>|\[[\w/]{1,60}\]")
"""Like `SPECIAL`, but it does not take the words between two comparison signs for one."""

UNFINISHED = re.compile(
    r'(?:<[^<>\s\ufffd]{0,30}|\[[A-Z_/]{0,30}|\{\s{0,8}"?\w{0,10}"?|`{1,3}\w{0,4})\s{0,8}\Z'
)
"""The end of a text that a parser may hold back, to see whether it becomes markup."""

THOUGHT_OPENS = re.compile(
    r"[<\[][\w:|]{0,12}(?<!end_)think\w*\|?[>\]]|<\|channel\|?>(?:analysis|thought)", re.IGNORECASE
)
THOUGHT_CLOSES = re.compile(r"[<\[](?:/[\w:]{0,8}|\|end_)think\w*\|?[>\]]|<channel\|>", re.IGNORECASE)

HEADER_OPENS = re.compile(r"<\|(?:start|channel|constrain|start_header_id)\|?>")
"""A role's or a channel's name follows, which no client gets."""

CALL_OPENS = re.compile(
    r"<(?!/)[^<>\s]{0,20}(?:tool|function|invoke|start_action|action_start|python_tag)[^<>]{0,60}>"
    r"|\[TOOL_\w+\]|(?<=[a-z] )to=(?=\w)",
    re.IGNORECASE,
)
CALL_CLOSES = re.compile(r"</[^<>\s]{0,20}(?:tool|function|invoke)[^<>]{0,20}>|<[^<>]{1,9}call.end[^<>]?>")

_BARE_CALL = re.compile(r'\A\s*[\[{]|\[?\{\s*"(?:name|type|tool|function)')
_ANSWER_FRAME = re.compile(r"</?(?:answer|response)>")
"""Some reasoning models wrap what follows their thought."""
_FRAME = re.compile(r"<\|(?:channel|message|start|end)\|>")


def thought_end(written: str) -> int:
    """Where the last marked piece of reasoning ends, or 0."""
    return max((each.end() for each in THOUGHT_CLOSES.finditer(written)), default=0)


def ends_in_thought(text: str) -> bool:
    return THOUGHT_OPENS.search(text, thought_end(text)) is not None


def is_parsers(marker: str) -> bool:
    """Whether a reasoning or tool parser is known to take this marker out, however it is tokenised."""
    kinds = THOUGHT_OPENS, THOUGHT_CLOSES, _ANSWER_FRAME, HEADER_OPENS, _FRAME, CALL_OPENS, CALL_CLOSES
    return any(kind.match(marker) for kind in kinds)


def marked_call(written: str) -> int | None:
    """Where the markup of the first call starts. One after the reasoning wins over a draft within it."""
    match = CALL_OPENS.search(written, thought_end(written)) or CALL_OPENS.search(written)
    return match.start() if match else None


def bare_call(written: str, names: Iterable[str]) -> int | None:
    """Where the first call starts, for a model that writes it as plain JSON or under its bare name."""
    after = thought_end(written)
    answer = written[after:]
    starts = [match.start()] if (match := _BARE_CALL.search(answer)) else []
    starts += [at for name in names if name and (at := answer.find(name)) >= 0]
    return after + min(starts) if starts else None


def grammar_start(written: str, names: Iterable[str]) -> int | None:
    """The first character at which a grammar for optional tool calls may have taken over, if there is one.

    Such a grammar leaves the model free until it starts a call. `names` are those of the delivered calls.
    """
    starts = [
        each.start()
        for each in SPECIAL.finditer(written)
        if each.end() < len(written)
        and not any(kind.fullmatch(each[0]) for kind in (THOUGHT_OPENS, THOUGHT_CLOSES, _FRAME))
    ]
    starts += [match.start() for kind in (CALL_OPENS, _BARE_CALL) if (match := kind.search(written))]
    starts += [at for at in [bare_call(written, names)] if at is not None]
    return min(starts, default=None)


def without_end_token(written: str) -> str:
    """`written` without its last marker, unless that closes a thought or a call."""
    last = next(
        (each for each in SPECIAL.finditer(written, max(0, len(written) - 64)) if each.end() == len(written)),
        None,
    )
    return (
        written[: last.start()] if last and MARKER.fullmatch(last[0]) and not is_parsers(last[0]) else written
    )


def may_be_held_back(piece: str) -> bool:
    """Whether a stream may have no delta for this token: white space, markup or part of a character."""
    return not (piece.strip() and piece.isascii()) or any(each in piece for each in "<[{`")
