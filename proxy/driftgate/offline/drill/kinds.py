"""Each kind of request in a drill. The likeliest to show a fault come first, and the costliest last."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from driftgate.core.apis.chat import tool_call
from driftgate.core.wire.jsontext import Json
from driftgate.offline.drill import words
from driftgate.offline.drill.target import EDIT_TOOL, THOUGHT, TOOLS, Target, written_calls

REPLY_TOKENS = 32
DEPTHS = (1280, 5120, 20_480, 40_960, 81_920, 160_000)
"""Long prompts' lengths, in tokens. Each is 1.25 times a length at which a slice of the verdict starts."""
_CONTEXT_SHARE = 0.85
_CACHED_TOKENS = 300
"""The length of the prefix that a conversation's steps share: two blocks or more of any engine's cache."""

_SCHEMA = {
    "type": "object",
    "properties": {
        "title": {"type": "string", "maxLength": 16},
        "year": {"type": "integer"},
        "true": {"type": "boolean"},
    },
    "required": ["title", "year", "true"],
    "additionalProperties": False,
}

Make = Callable[[random.Random], Json | list[Json]]
"""Writes a request, or the steps of one conversation."""


@dataclass(frozen=True, slots=True)
class Kind:
    name: str
    make: Make
    api: str = "chat"
    weight: int = 0
    """Its share of the requests that follow once every kind has been tried."""
    at_once: int | None = None
    """If set, its requests go in a batch of their own, of this size."""

    def requests(self, rng: random.Random, model: str | None, stream: bool) -> list[Json]:
        made = self.make(rng)
        named = {"model": model} if model else {}
        return [named | {"stream": stream} | each for each in (made if isinstance(made, list) else [made])]


def kinds_for(target: Target, up_to_context: bool = True) -> list[Kind]:
    """The kinds of request that `target` can be sent.

    `up_to_context` adds a prompt that nearly fills the context. Without it, servers with different context
    lengths get the same prompts, as far as those fit.
    """
    kinds = [
        Kind("greedy chat", lambda rng: _chat(words.question(rng)), weight=4),
        Kind("conversation on the cache", partial(_conversation, target), weight=1),
        Kind("batch of 20", lambda rng: _chat(words.question(rng), max_tokens=16), at_once=20),
        *_calls(target),
        Kind("cool sampling", partial(_sampled, temperature=0.6), weight=4),
        Kind("warm sampling", partial(_sampled, temperature=1), weight=3),
        Kind("default sampling", _sampled, weight=1),
        Kind("top-k", partial(_sampled, temperature=1, top_k=3), weight=1),
        Kind("top-p", partial(_sampled, temperature=0.9, top_p=0.5), weight=1),
        Kind("penalties", partial(_sampled, temperature=0, frequency_penalty=0.8, presence_penalty=0.4)),
        Kind("split characters", lambda rng: _recited(target, f"{words.symbols(rng)} {words.thing(rng)}")),
        Kind("short reply to its end", lambda rng: _chat(words.REPEAT + words.sentence(rng), max_tokens=64)),
        Kind("stop string", _stopped),
        Kind("JSON schema", _shaped),
        Kind("code", lambda rng: _chat(words.coding_task(rng)), weight=2),
        Kind("other scripts", lambda rng: _chat(words.foreign_question(rng)), weight=1),
        Kind("long reply", lambda rng: _sampled(rng, temperature=0.8, max_tokens=160)),
        Kind("alone", lambda rng: _chat(words.question(rng)), at_once=1),
        *(Kind(f"model {name}", partial(_for_model, name), weight=1) for name in target.models[1:]),
        *(
            Kind(f"{api} API", _ON_API[api], api, weight=int(api == "completions"))
            for api in target.apis
            if api in _ON_API
        ),
    ]
    room = int(_CONTEXT_SHARE * target.context) - 2 * REPLY_TOKENS
    depths = [each for each in DEPTHS if each <= room] + [room] * up_to_context
    deep = (
        Kind(f"prompt of {each:,} tokens", partial(_deep, target, each), at_once=2)
        for each in sorted(set(depths))
    )
    return [*kinds, *deep]


def _user(text: str) -> Json:
    return {"role": "user", "content": text}


def _chat(text: str, **fields: object) -> Json:
    return {"messages": [_user(text)], "max_tokens": REPLY_TOKENS, "temperature": 0} | fields


def _sampled(rng: random.Random, **fields: object) -> Json:
    """Half of these requests have a seed, since engines sample seeded requests by another code path."""
    seed = {"seed": rng.getrandbits(31)} if rng.random() < 0.5 else {}
    return {"messages": [_user(words.question(rng))], "max_tokens": REPLY_TOKENS} | seed | fields


def _for_model(name: str | None, rng: random.Random) -> Json:
    return _chat(words.question(rng), model=name)


def _recited(target: Target, text: str, **fields: object) -> Json:
    """Asks for exactly `text`, and forces it where the engine allows."""
    return target.forcing(_chat(words.REPEAT + text, max_tokens=len(text.encode()) + 8, **fields), text)


def _stopped(rng: random.Random) -> Json:
    """The stop string spans two words, and so two tokens."""
    text = words.sentence(rng)
    space = text.rindex(" the ")
    return _chat(words.REPEAT + text, stop=[text[space - 2 : space + 3]], max_tokens=64)


def _shaped(rng: random.Random) -> Json:
    shape = {"type": "json_schema", "json_schema": {"name": "book", "schema": _SCHEMA}}
    return _chat(
        f"Invent a book about {words.thing(rng)} from {rng.randint(1700, 2020)}, as JSON.",
        response_format=shape,
        max_tokens=80,
    )


def _conversation(target: Target, rng: random.Random) -> list[Json]:
    turns, steps = [{"role": "system", "content": f"Notes: {_notes(target, _CACHED_TOKENS, rng)}"}], []
    for _ in range(3):
        turns = [*turns, _user(words.question(rng))]
        steps.append(_chat("") | {"messages": turns})
        turns = [*turns, {"role": "assistant", "content": words.sentence(rng)}]
    return steps


def _deep(target: Target, tokens: int, rng: random.Random) -> Json:
    return _chat(f"{_notes(target, tokens, rng)}\n\nUsing the notes above: {words.question(rng)}")


def _notes(target: Target, tokens: int, rng: random.Random) -> str:
    return words.notes(rng, max(1, round(tokens / target.sentence_tokens)))


def _calls(target: Target) -> list[Kind]:
    def forced(write: Callable[[random.Random], list[Json]], before: str = "") -> Make:
        markup = target.call_markup or ""
        return lambda rng: _recited(target, before + written_calls(markup, write(rng)), tools=TOOLS)

    def asked(rng: random.Random, **fields: object) -> Json:
        wish = f"Call the edit tool with these arguments: {json.dumps(_arguments(rng), ensure_ascii=False)}"
        return _chat(wish, tools=TOOLS, max_tokens=128, **fields)

    def thought(rng: random.Random) -> Json:
        return _recited(
            target, THOUGHT.replace("THOUGHT", words.sentence(rng)).replace("ANSWER", words.sentence(rng))
        )

    free = [
        Kind("tools offered", lambda rng: asked(rng) | {"max_tokens": 96}),
        Kind("required call", partial(asked, tool_choice="required")),
        Kind("tool result", _after_result),
        *[Kind("thought", thought)] * target.parses_thoughts,
    ]
    if not target.call_markup:
        return free
    return [
        Kind("call with awkward values", forced(lambda rng: [_call(rng)])),
        Kind("call with its name last", forced(lambda rng: [_name_last(rng)])),
        Kind("two calls", forced(lambda rng: [_call(rng), _call(rng)])),
        Kind("call to an unknown tool", forced(lambda rng: [_call(rng) | {"name": "erase"}])),
        *free,
    ]


def _arguments(rng: random.Random) -> Json:
    """Arguments that expose known bugs in tool-call parsers.

    Parsers have stripped white space, turned strings of digits into numbers, and mistaken an argument called
    `name` for the tool's name.
    """
    return {
        "name": str(rng.randint(100, 999)),
        "path": f' {words.thing(rng)}/"é"\n',
        "line": rng.randint(2, 9999),
    }


def _call(rng: random.Random) -> Json:
    return {"name": EDIT_TOOL["name"], "arguments": _arguments(rng)}


def _name_last(rng: random.Random) -> Json:
    """A call whose `name` key comes last. Half omit the argument `name`, which can hide another fault."""
    arguments = _arguments(rng)
    if rng.random() < 0.5:
        del arguments["name"]
    return {"arguments": arguments, "name": EDIT_TOOL["name"]}


def _after_result(rng: random.Random) -> Json:
    call = tool_call("call00001", "edit", json.dumps({"path": f"{words.thing(rng)}.txt"}))
    turns = [
        _user(f"Edit my notes, and then: {words.question(rng)}"),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call00001", "content": f"Saved {rng.randint(2, 99)} lines."},
    ]
    return _chat("", tools=TOOLS) | {"messages": turns}


def _options(rng: random.Random) -> Json:
    return {"options": {"num_predict": REPLY_TOKENS, "temperature": rng.choice([0, 0.8])}}


_ON_API: dict[str, Make] = {
    "completions": lambda rng: {"prompt": words.notes(rng, 2), "max_tokens": REPLY_TOKENS, "temperature": 0},
    "responses": lambda rng: {
        "input": words.question(rng),
        "max_output_tokens": REPLY_TOKENS,
        "temperature": 0,
        "store": False,
    },
    "messages": lambda rng: _chat(words.question(rng), system=words.sentence(rng)),
    "ollama_chat": lambda rng: {"messages": [_user(words.question(rng))]} | _options(rng),
    "ollama_generate": lambda rng: {"prompt": words.question(rng)} | _options(rng),
}
