"""Finds out whether the reference exposes its parser, for a stronger check of tool calls and reasoning."""

from driftgate.audit.doctor.fixes import restart_with
from driftgate.audit.doctor.result import Result
from driftgate.audit.doctor.subject import Subject
from driftgate.engines import Parser

_TEXT = "Hello."


async def parser(reference: Subject) -> Result:
    engine, tokenizer, parsed = reference.engine, reference.engine.tokenizer(reference.model), None
    if isinstance(engine, Parser) and tokenizer:
        parsed = await engine.parse(
            reference.model, reference.request(), [], await tokenizer.encode(_TEXT), _TEXT
        )
    if parsed:
        return reference.found("parser", "ok", "tool calls and reasoning are held against its own parser")
    detail = "no route runs its parser, so tool calls and reasoning are held against the decoded tokens"
    return reference.found("parser", "absent", detail, restart_with(engine, "parser"))
