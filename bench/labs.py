"""Seeded traffic for the tiny model, and labs and replays inside one process."""

import json
import random
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from aiohttp import web

from driftgate.core.evidence import Record
from driftgate.lab import Faults, LabConfig, create_app
from driftgate.lab.recital import INSTRUCTION
from driftgate.offline import commands
from driftgate.offline.compare import record
from driftgate.offline.drill import drill_inputs
from driftgate.settings import DrillSettings, RecordSettings, ReplaySettings

Body = dict[str, Any]

WORDS = "sea dog stone fire tree world book light house river mountain story water friend road night".split()  # noqa: SIM905
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 6}, "ok": {"type": "boolean"}},
    "required": ["city", "ok"],
}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]


def _spelling(character: str) -> Body:
    """Makes the reply start with the character, a token for each byte."""
    bias = {str(byte): 100 - 20 * at for at, byte in enumerate(character.encode())}
    return {"logit_bias": bias, "repetition_penalty": 1000, "max_tokens": 8}


def _reciting(rng: random.Random, template: str) -> Body:
    """Makes the model write the template of its own accord, with a random word and number in it."""
    text = template.replace("WORD", rng.choice(WORDS)).replace("NUMBER", str(rng.randrange(10, 10_000)))
    turns = [{"role": "user", "content": f"{rng.getrandbits(16)}. {INSTRUCTION}{text}"}]
    return {"temperature": 0, "max_tokens": 250, "tools": _PAY, "messages": turns}


_PAID = {"to": {"type": "string"}, "code": {"type": "string"}, "sum": {"type": "integer"}}
_WHEN = {"when": {"type": "object", "properties": {"day": {"type": "string"}}}}
_PAY = [
    {
        "type": "function",
        "function": {"name": "pay", "parameters": {"type": "object", "properties": _PAID | _WHEN}},
    }
]
_CALL = (
    '<tool_call>{"name": "pay", "arguments": {"to": " WORD", "code": "NUMBER", "sum": NUMBER}}</tool_call>'
)


KINDS: dict[str, Callable[[random.Random], Body]] = {
    "greedy": lambda rng: {"temperature": 0},
    "sampled": lambda rng: {"temperature": 0.8},
    "hot": lambda rng: {"temperature": rng.choice([1.0, 1.3])},
    "default": lambda rng: {},
    "top_p": lambda rng: {"temperature": 0.9, "top_p": 0.6},
    "top_k": lambda rng: {"temperature": 1, "top_k": 3},
    "penalties": lambda rng: {
        "temperature": rng.choice([0, 0.7]),
        "frequency_penalty": 1,
        "presence_penalty": 0.5,
    },
    "bias": lambda rng: {
        "temperature": 0,
        "logit_bias": {str(rng.randrange(300, 500)): rng.choice([-100, 5, 100])},
    },
    "stop": lambda rng: {"temperature": rng.choice([0, 0.8]), "stop": [rng.choice(["e ", "t ", "n "])]},
    "choices": lambda rng: {"temperature": 0.8, "n": 2, "max_tokens": 12},
    "tool": lambda rng: {"temperature": 0.7, "tools": TOOLS, "tool_choice": "required", "max_tokens": 160},
    "optional_tool": lambda rng: {"temperature": 0, "tools": TOOLS},
    "schema": lambda rng: {
        "temperature": rng.choice([0, 0.8]),
        "max_tokens": rng.choice([6, 48]),
        "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}},
    },
    "multibyte": lambda rng: {"temperature": 0, **_spelling(rng.choice("🦊你"))},
    "one_token": lambda rng: {"temperature": rng.choice([0, 1]), "max_tokens": 1},
}
SPECIAL_KINDS: dict[str, Callable[[random.Random], Body]] = {
    "streamed": lambda rng: {"temperature": 0, "stream": True},
    "streamed_tool": lambda rng: KINDS["tool"](rng) | {"stream": True},
    "own_call": lambda rng: _reciting(rng, _CALL),
    "two_calls": lambda rng: _reciting(rng, _CALL * 2),
    "bad_call": lambda rng: _reciting(rng, _CALL.replace("pay", "pays")),
    "thought": lambda rng: _reciting(rng, "<think>The WORD is NUMBER.</think>It is the WORD."),
    "adapter": lambda rng: {"temperature": 0, "model": "adapter"},
    "long": lambda rng: {
        "temperature": 0,
        "messages": [{"role": "user", "content": " ".join(rng.choices(WORDS, k=1050))}],
    },
    "to_the_end": lambda rng: {"temperature": 1, "max_tokens": 200},
}
MIX = dict.fromkeys(KINDS, 1.0) | {"greedy": 3.0, "sampled": 3.0, "tool": 0.4, "optional_tool": 0.4}


def requests(seed: int, count: int, weights: dict[str, float] = MIX, max_tokens: int = 32) -> list[Body]:
    rng, bodies = random.Random(seed), []
    for kind in rng.choices(list(weights), list(weights.values()), k=count):
        text = " ".join(rng.choices([*WORDS, "é", "ü"], k=rng.randint(4, 8)))
        body = {"model": "lab", "messages": [{"role": "user", "content": text}], "max_tokens": max_tokens}
        body |= {"seed": rng.getrandbits(30), "stream": rng.random() < 0.5}
        bodies.append(body | (KINDS | SPECIAL_KINDS)[kind](rng))
    return bodies


@asynccontextmanager
async def lab(**options: Any) -> AsyncIterator[str]:
    """Keywords are fields of `Faults` or of `LabConfig`."""
    faults = {name: options.pop(name) for name in list(options) if hasattr(Faults(), name)}
    runner = web.AppRunner(
        create_app(LabConfig(adapter="adapter", faults=Faults(**faults), **options)), access_log=None
    )
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


async def replay(
    bodies: list[Body], candidate: str, reference: str, **options: Any
) -> tuple[dict[str, Any], list[Record]]:
    with tempfile.TemporaryDirectory() as folder:
        log, ledger = Path(folder, "log.jsonl"), str(Path(folder, "ledger.db"))
        log.write_text("".join(json.dumps(body) + "\n" for body in bodies))
        settings = ReplaySettings(
            candidate=candidate,
            reference=reference,
            ledger=ledger,
            reference_tokens_per_second=1e9,
            **options,
        )
        verdict = await commands.replay(settings, [log], lambda progress: None)
        return verdict, list(commands.stored_records(ledger, verdict["run"]["id"]))


async def drill(candidate: str, reference: str, **options: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        where = {"candidate": candidate, "reference": reference, "ledger": str(Path(folder, "ledger.db"))}
        settings = DrillSettings(**where, reference_tokens_per_second=1e9, **options)
        return await commands.drill(settings, lambda progress: None)


async def record_baseline(server: str, output: Path, limit: int | None = None) -> Path:
    """What `driftgate record --drill` writes."""
    settings = RecordSettings(server=server, top_k=20, concurrency=4)
    inputs = await drill_inputs(settings.connect("server", settings.timeout), None, limit)
    await record(settings, inputs, output, lambda progress: None)
    return output
