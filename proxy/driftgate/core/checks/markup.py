"""What special tokens, reasoning and tool calls look like in a model's text, across model families."""

import re
from collections.abc import Iterable

from driftgate.core.evidence import Transcript

SPECIAL = re.compile(r"<[^<>]{1,60}>|\[[\w/]{1,60}\]")
"""What special tokens look like. Engines leave them out of the text, and parsers act on them."""

MARKER = re.compile(r"<[|\uff5c][^<>\ufffd]{1,60}>|<[^<>\s\ufffd]{1,60}>|\[[\w/]{1,60}\]")
"""Like `SPECIAL`, but it does not mistake the middle of "a < b and c > d" for a special token."""

UNFINISHED = re.compile(
    r'(?:<[^<>\s\ufffd]{0,30}|\[[A-Z_/]{0,30}|\{\s{0,8}"?\w{0,10}"?|`{1,3}\w{0,4})\s{0,8}\Z'
)
"""The end of a text that a parser may hold back, to see whether it becomes markup."""

THOUGHT_OPENS = re.compile(
    r"[<\[][\w:|]{0,12}(?<!end_)think\w*\|?[>\]]|<\|channel\|?>(?:analysis|thought)", re.IGNORECASE
)
THOUGHT_CLOSES = re.compile(r"[<\[](?:/[\w:]{0,8}|\|end_)think\w*\|?[>\]]|<channel\|>", re.IGNORECASE)

HEADER_OPENS = re.compile(r"<\|(?:start|channel|constrain|start_header_id)\|?>")
"""Markers that are followed by the name of a role or a channel. No client gets that name."""

CALL_CLOSES = re.compile(
    r"</(?:\w{1,12}[:_]|\uff5cDSML\uff5c ?)?(?:(?:tool|function)_?(?:calls?|use)|function|invoke|calls)>"
    r"|<[|\uff5c][^<>]{0,24}(?:(?:calls?|section|action|python)[_\u2581]end|tools_suffix)[|\uff5c]>"
    r"|<\|(?:\w{1,12}:)?end_(?:action|tool_request)[\w:]{0,9}\|>"
    r"|<end_function_call>|<tool_call\|>|<\|call\|>",
    re.IGNORECASE,
)
CALL_OPENS = re.compile(
    rf"(?!{CALL_CLOSES.pattern})(?:"
    r"<[|\uff5c][^<>\s]{0,20}(?:tool|function|start_action|action_start|python_(?:tag|start))[^<>]{0,60}>"
    r"|<\uff5cDSML\uff5c ?(?:invoke|calls)[^<>]{0,80}>"
    r"|<(?:\w{1,12}[:_])?(?:tool|function)_?(?:calls?|use)>"
    r"|<(?:\w{1,12}:)?(?:function|invoke)(?:=|\s{1,4}name=)[^<>]{0,80}>"
    r"|\[TOOL_\w+\]|functools(?=\[)"
    r"|(?:\A ?|(?<=\|>commentary )|(?<=\|>analysis )|(?<=\|>assistant ))to=(?!self\b|user\b)(?=\w))",
    re.IGNORECASE,
)

_BARE_CALL = re.compile(r'\A\s*[\[{]|\[?\{\s*"(?:name|type|tool|function)')
_OPENS_BARE = re.compile(r"\s*(?:\[\s*)?\{|\s*\[\s*[\w.]+\(")
_QUOTED = r""""(?:\\.|[^"\\])*+"?|'(?:\\.|[^'\\])*+'?"""
_CALL_GOES_ON = re.compile(r"\s*[{\[<]|\w")
_ANALYSIS = re.compile(
    r"(?:(?:<\|start\|>assistant)?<\|channel\|>analysis<\|message\|>.*?<\|end\|>)+", re.DOTALL
)
"""Reasoning in the Harmony format. It has no closing marker of its own: `<|end|>` ends every message."""
_ANSWER_FRAME = re.compile(r"</?(?:answer|response)>")
"""The tags in which some reasoning models wrap the answer that follows their reasoning."""
_FRAME = re.compile(r"<\|(?:channel|message|start|end)\|>")
_NOT_PROSE = re.compile(r"<[|\uff5c\]][^<>]{1,60}>|\[[A-Z_]{4,60}\]")
"""Markers that neither HTML nor code would have."""
_CLOSING_TAG = re.compile(r"</(?!s>)")


def thought_end(written: str) -> int:
    """Where the reasoning that the text starts with ends, or 0. Its opening marker may be in the prompt."""
    if analysis := _ANALYSIS.match(written):
        return analysis.end()
    closer = _search(THOUGHT_CLOSES, written, 0)
    if not closer or (not starts_with_thought(written) and _is_in_call(written, closer.start())):
        return 0
    return closer.end()


def starts_with_thought(written: str) -> bool:
    return THOUGHT_OPENS.match(written.lstrip()) is not None


def thought_of(written: str) -> str:
    """The reasoning that the text starts with, without its markup."""
    thought = THOUGHT_OPENS.sub("", written[: thought_end(written)])
    return MARKER.sub(lambda marker: "" if is_parser_markup(marker[0]) else marker[0], thought).strip()


def ends_in_thought(text: str) -> bool:
    closed = max((each.end() for each in THOUGHT_CLOSES.finditer(text)), default=0)
    return THOUGHT_OPENS.search(text, max(closed, thought_end(text))) is not None


def opens_bare(answer: str) -> bool:
    """Whether `answer` starts like a tool call with no markup: as JSON, or as a list of Python calls."""
    return _OPENS_BARE.match(answer) is not None


def _search(markup: re.Pattern[str], text: str, at: int) -> re.Match[str] | None:
    """The first match from `at` on. If a call with no markup starts at `at`, its strings are skipped."""
    if not _OPENS_BARE.match(text, at):
        return markup.search(text, at)
    either = re.compile(f"(?P<quoted>{_QUOTED})|{markup.pattern}", markup.flags | re.DOTALL)
    return next((each for each in either.finditer(text, at) if not each["quoted"]), None)


def _is_in_call(text: str, at: int) -> bool:
    opened = [
        each.end() for each in CALL_OPENS.finditer(text, 0, at) if _CALL_GOES_ON.match(text, each.end())
    ]
    return bool(opened) and not CALL_CLOSES.search(text, opened[-1], at)


def is_parser_markup(marker: str) -> bool:
    """Whether a reasoning or tool parser is known to take this marker out, however it is tokenised."""
    kinds = THOUGHT_OPENS, THOUGHT_CLOSES, _ANSWER_FRAME, HEADER_OPENS, _FRAME, CALL_OPENS, CALL_CLOSES
    return any(kind.match(marker) for kind in kinds)


def unknown_markers(written: str) -> list[re.Match[str]]:
    """The special tokens, before the end token, that belong to no format known here."""
    return [each for each in _NOT_PROSE.finditer(without_end_token(written)) if not is_parser_markup(each[0])]


def marked_call(written: str) -> int | None:
    """Where the markup of the first call after the reasoning starts."""
    match = _search(CALL_OPENS, written, thought_end(written))
    return match.start() if match else None


def bare_call(written: str, names: Iterable[str]) -> int | None:
    """Where the first call starts, for a model that writes it as plain JSON or under its bare name.

    A name within a sentence starts no call.
    """
    after = thought_end(written)
    named = "|".join(re.escape(name) for name in names if name) or "(?!)"
    match = re.search(rf"""{_BARE_CALL.pattern}|(?:\A ?|(?<=[\[\]>"=:.\n]))(?:{named})""", written[after:])
    return after + match.start() if match else None


def grammar_start(written: str, names: Iterable[str]) -> int | None:
    """The first character at which a grammar for optional tool calls may have taken over, if there is one.

    Such a grammar leaves the model free until it starts a call. `names` are those of the delivered calls. If
    calls were delivered but `written` has no known call markup, anything like a tag may have started them.
    """
    names = list(names)
    markers = SPECIAL if names and marked_call(written) is None else _NOT_PROSE
    starts = [
        each.start()
        for each in markers.finditer(written)
        if each.end() < len(written)
        and not any(kind.fullmatch(each[0]) for kind in (THOUGHT_OPENS, THOUGHT_CLOSES, _FRAME))
    ]
    starts += [match.start() for kind in (CALL_OPENS, _BARE_CALL) if (match := kind.search(written))]
    starts += [at for at in [bare_call(written, names)] if at is not None]
    return min(starts, default=None)


def without_end_token(written: str) -> str:
    """`written` without the marker that it ends in, unless that is parser markup or a closing tag."""
    tail = SPECIAL.finditer(written, max(0, len(written) - 64))
    last = next((each[0] for each in tail if each.end() == len(written)), "")
    ends = MARKER.fullmatch(last) and not (is_parser_markup(last) or _CLOSING_TAG.match(last))
    return written.removesuffix(last) if ends else written


def is_unfinished(transcript: Transcript) -> bool:
    """Whether a limit or a stop string ended the reply, so that it may break off anywhere."""
    written = transcript.written or ""
    return transcript.cut or (transcript.may_have_stopped and without_end_token(written) == written)


def may_be_held_back(piece: str) -> bool:
    """Whether a stream may have no delta for this token: white space, markup or part of a character."""
    return not (piece.strip() and piece.isascii()) or any(each in piece for each in "<[{`")
