"""Tool calls in each model family's markup, and requests that make the lab write them."""

import json

from aiohttp import web

from driftgate.lab.recital import INSTRUCTION
from tests.support.servers import chat

SCHEMA = {
    "type": "object",
    "properties": {"to": {"type": "string"}, "amount": {"type": "integer"}, "note": {"type": "string"}},
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("pay", "refund")]


def as_json(value):
    return json.dumps(value, ensure_ascii=False)


def _raw(value):
    return value if isinstance(value, str) else as_json(value)


def _each(template):
    return lambda calls: "\n".join(template(name, arguments) for name, arguments in calls)


def _tags(template, arguments):
    return "".join(template.format(key, _raw(value)) for key, value in arguments.items())


def _gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else as_json(value)


def _keywords(arguments):
    return ", ".join(f"{key}={value!r}" for key, value in arguments.items())


hermes = _each(lambda n, a: f"<tool_call>\n{as_json({'name': n, 'arguments': a})}\n</tool_call>")
_QWEN = "<parameter={}>\n{}\n</parameter>\n"
qwen3_coder = _each(lambda n, a: f"<tool_call>\n<function={n}>\n{_tags(_QWEN, a)}</function>\n</tool_call>")
_GLM, _MINIMAX = "<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n", '<parameter name="{}">{}</parameter>\n'

MARKUPS = {
    "hermes": hermes,
    "qwen3_coder": qwen3_coder,
    "pythonic": lambda calls: "[" + ", ".join(f"{n}({_keywords(a)})" for n, a in calls) + "]",
    "granite": lambda calls: "<tool_call>" + as_json([{"arguments": a, "name": n} for n, a in calls]),
    "llama3": lambda calls: "; ".join(as_json({"name": n, "parameters": a}) for n, a in calls),
    "mistral": lambda calls: "".join(f"[TOOL_CALLS]{n}[ARGS]{as_json(a)}" for n, a in calls),
    "harmony": lambda calls: "<|call|><|start|>assistant".join(
        f"<|channel|>commentary to=functions.{n} <|constrain|>json<|message|>{as_json(a)}" for n, a in calls
    ),
    "glm": _each(lambda n, a: f"<tool_call>{n}\n{_tags(_GLM, a)}</tool_call>"),
    "minimax": lambda calls: (
        "<minimax:tool_call>\n"
        + "".join(f'<invoke name="{n}">\n{_tags(_MINIMAX, a)}</invoke>\n' for n, a in calls)
        + "</minimax:tool_call>"
    ),
    "kimi": lambda calls: (
        "<|tool_calls_section_begin|>"
        + "".join(
            f"<|tool_call_begin|>functions.{n}:{at}<|tool_call_argument_begin|>{as_json(a)}<|tool_call_end|>"
            for at, (n, a) in enumerate(calls)
        )
        + "<|tool_calls_section_end|>"
    ),
    "gemma": lambda calls: "".join(f"<|tool_call>call:{n}{_gemma(a)}<tool_call|>" for n, a in calls),
}


def reciting(text, number=0, **fields):
    """A chat that the tiny model answers with `text`. Each `number` gives another prompt."""
    return chat(f"{number}. {INSTRUCTION}{text}", **{"max_tokens": 400, "tools": TOOLS} | fields)


def delivering(content=None, reasoning=None, tool_calls=(), finish_reason="stop"):
    """A `tamper` that keeps a chat's tokens and logprobs, and gives the client this message instead."""

    async def tamper(request, handler):
        body = await request.json()
        if "messages" not in body or not request.path.endswith("completions"):
            return await handler(request)
        request._read_bytes = json.dumps(body | {"stream": False}).encode()
        reply = json.loads((await handler(request)).body)
        (choice,) = reply["choices"]
        calls = [{"index": at, "id": f"c{at}", "function": call} for at, call in enumerate(tool_calls)]
        del choice["message"]
        message = {"content": content, "reasoning": reasoning, "tool_calls": calls}
        choice |= {"delta" if body.get("stream") else "message": message, "finish_reason": finish_reason}
        if not body.get("stream"):
            return web.json_response(reply)
        return web.Response(
            text=f"data: {json.dumps(reply)}\n\ndata: [DONE]\n\n", content_type="text/event-stream"
        )

    return tamper
