"""Finds out what the candidate supports, for a drill, with a few small requests that are not audited."""

import json
import random
from contextlib import suppress
from dataclasses import dataclass, field

from driftgate.core.apis import APIS, PATHS
from driftgate.core.apis.request import GenerationRequest
from driftgate.core.config import ConfigError
from driftgate.core.evidence import AuditError, Delivered, Unauditable
from driftgate.core.wire.jsontext import Json
from driftgate.core.wire.reply import count, delivered, parts_by_choice
from driftgate.engines import Engine
from driftgate.engines.connection import CallRefused
from driftgate.offline.drill import words

MAX_MODELS = 4
_UNKNOWN_CONTEXT = 2048
_SAMPLE_SENTENCES, _USUAL_SENTENCE_TOKENS = 25, 14

CALL_MARKUPS = (
    "<tool_call>\nCALL\n</tool_call>",
    "<|tool_call|>[CALL]",
    "<tool_call>[CALL]",
    "[TOOL_CALLS] [CALL]",
)
"""The tool-call markup of Hermes, two versions of Granite, and Mistral. All but the first hold a list."""
THOUGHT = "<think>THOUGHT</think>ANSWER"

EDIT_TOOL: Json = {
    "name": "edit",
    "description": "Edit a file.",
    "parameters": {
        "type": "object",
        "properties": {
            "path": {"type": "string", "maxLength": 24},
            "name": {"type": "string", "maxLength": 24},
            "line": {"type": "integer"},
            "after": {"type": "object", "properties": {"text": {"type": "string", "maxLength": 24}}},
        },
        "required": ["path"],
    },
}
TOOLS = [{"type": "function", "function": EDIT_TOOL}]


@dataclass(frozen=True, slots=True)
class Target:
    models: tuple[str | None, ...]
    context: int
    sentence_tokens: float
    """The mean length, in tokens, of a sentence from `words.sentence`."""
    apis: tuple[str, ...] = ("chat", "completions")
    call_markup: str | None = None
    """The entry of `CALL_MARKUPS` that the server parses. Known only if a reply's text can be forced."""
    parses_thoughts: bool = False
    engine: Engine | None = field(default=None, repr=False)
    """The candidate's engine, if its reply can be forced to be a given text."""

    def forcing(self, body: Json, text: str) -> Json:
        """`body`, with the fields that make the reply exactly `text` where the engine has such fields."""
        return body | (self.engine.forcing(GenerationRequest("chat", body), text) if self.engine else {})


def written_calls(markup: str, calls: list[Json]) -> str:
    texts = [json.dumps(each, ensure_ascii=False) for each in calls]
    if "[CALL]" in markup:
        return markup.replace("[CALL]", f"[{', '.join(texts)}]")
    return "\n".join(markup.replace("CALL", each) for each in texts)


async def plain_target(engine: Engine, model: str | None, *others: Engine) -> Target:
    """A target with only the features that every server has. Its context fits the `others` too."""
    listed = engine.identity.models if not engine.loads_on_demand else ()
    models = (engine.dialect.served_model(model),) if model or not listed else listed[:MAX_MODELS]
    contexts = [each.identity.context for each in (engine, *others)]
    sample = words.notes(random.Random(0), _SAMPLE_SENTENCES)
    tokens = await _length_of(sample, engine, models[0]) / _SAMPLE_SENTENCES or _USUAL_SENTENCE_TOKENS
    return Target(models, min(filter(None, contexts), default=_UNKNOWN_CONTEXT), tokens)


async def _length_of(text: str, engine: Engine, model: str | None) -> int:
    """The token count of `text`, or 0 if unknown. Raises `ConfigError` if the key or model is refused."""
    common = {"model": model, "max_tokens": 1}
    with suppress(AuditError):
        try:
            answer = await engine.connection.call(PATHS["completions"], common | {"prompt": text})
        except CallRefused:
            try:
                turns = [{"role": "user", "content": text}]
                answer = await engine.connection.call(PATHS["chat"], common | {"messages": turns})
            except CallRefused as refusal:
                if refusal.status in (401, 403, 404):
                    raise ConfigError(f"{refusal.detail} The model asked for was {model!r}.") from None
                raise
        with engine.connection.reading("a request"):
            return count((answer.get("usage") or {}).get("prompt_tokens") or 0)
    return 0


async def whole_target(candidate: Engine, model: str | None, reference: Engine) -> Target:
    """`plain_target`, plus the candidate's APIs, its markup, and whether its replies can be forced.

    Markup is tried on the reference too, since a candidate that parses none may have a broken parser.
    """
    plain = await plain_target(candidate, model, reference)
    own = [name for name, api in APIS.items() if api.only_on in (None, candidate.name)]
    apis = tuple([name for name in own if await _serves(candidate, PATHS[name])])
    readers = [(candidate, plain.models[0])]
    if reference.same_engine_as(candidate) and reference.connection.url != candidate.connection.url:
        readers.append((reference, reference.dialect.served_model(None)))
    markup, thinks = None, False
    for engine, name in readers:
        for each in () if markup else CALL_MARKUPS:
            call = written_calls(each, [{"name": "edit", "arguments": {"path": "a"}}])
            if (await _made_to_write(engine, name, call, TOOLS)).calls:
                markup = each
                break
        thinks = thinks or (await _made_to_write(engine, name, THOUGHT, None)).reasoning.strip() == "THOUGHT"
    forces = (await _made_to_write(candidate, plain.models[0], "Yes, it is.", None)).content == "Yes, it is."
    return Target(
        plain.models,
        plain.context,
        plain.sentence_tokens,
        apis,
        markup,
        thinks,
        candidate if forces or markup else None,
    )


async def _serves(engine: Engine, path: str) -> bool:
    """Whether the server has this route. The trial request is invalid, so that nothing is generated."""
    try:
        await engine.connection.call(path, {"model": engine.dialect.served_model(None), "stream": "?"})
    except CallRefused as refusal:
        return refusal.status not in (404, 405, 501)
    except AuditError:
        pass
    return True


async def _made_to_write(engine: Engine, model: str | None, text: str, tools: list[Json] | None) -> Delivered:
    """Force the reply to be `text`, and return it as the server parsed it. Empty if it cannot be forced."""
    body: Json = {"model": model, "messages": [{"role": "user", "content": words.REPEAT + text}]}
    body |= {"max_tokens": len(text) + 8, "temperature": 0} | ({"tools": tools} if tools else {})
    with suppress(AuditError, Unauditable):
        if forcing := engine.forcing(GenerationRequest("chat", body), text):
            answer = await engine.connection.call(PATHS["chat"], body | forcing)
            with engine.connection.reading("a request"):
                return delivered(parts_by_choice([answer]))[0]
    return Delivered("")
