"""NVIDIA Flare's wire format in front of a lab, as read from its server's source and documentation.

Unlike the engine, it reports logprobs from after a grammar's mask, always counts no cached tokens,
and takes tools only in chat.
"""

import secrets
import time
from collections import defaultdict
from contextlib import aclosing, suppress
from dataclasses import dataclass, field

import msgspec
from aiohttp import web

from tests.doubles.lab_client import (
    CHAT,
    COMPLETIONS,
    TOP,
    Lab,
    Part,
    Refusal,
    pick,
    ranked,
    read_body,
    reply,
    tokenizer,
)

MODEL = "lab"
CONTEXT = 4096
DEFAULT_MAX_TOKENS = 256
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
ID_PREFIXES = {CHAT: "chatcmpl", COMPLETIONS: "cmpl", RESPONSES: "resp", MESSAGES: "msg"}

# Those of the Qwen recipes. A parameter without a range is fixed at its default.
SEED = 42
DEFAULTS = {"temperature": 1.0, "top_p": 0.95, "top_k": 20, "min_p": 0.0, "repetition_penalty": 1.0}
DEFAULTS |= {"presence_penalty": 0.0, "frequency_penalty": 0.0}
RANGES = dict.fromkeys(DEFAULTS) | {
    "temperature": {"min": 0.7, "max": 1.0},
    "top_p": {"min": 0.8, "max": 0.95},
    "presence_penalty": {"min": 0.0, "max": 2.0},
}


def create_app(lab_url, *, old_package=False, prompt_logprobs=True):
    """An `old_package` refuses `logprob_token_ids`. The model card reveals neither option."""
    app = web.Application(client_max_size=32 << 20)
    lab = Lab(lab_url, app)

    async def models(request):
        flare = {"vocab_size": len(tokenizer().pieces), "max_top_logprobs": TOP, "max_concurrency": 16}
        flare |= {"prefill_chunk_size": 512, "default_max_tokens": DEFAULT_MAX_TOKENS}
        flare |= {"sampling_defaults": {"seed": SEED, **DEFAULTS}, "sampling_ranges": RANGES}
        flare |= {"input_modalities": ["text"], "output_modalities": ["text"]}
        card = {"id": MODEL, "object": "model", "created": 0, "owned_by": "local", "root": MODEL}
        card |= {"parent": None, "max_model_len": CONTEXT, "permission": [{"allow_logprobs": True}]}
        return reply({"object": "list", "data": [card | {"flare": flare}]})

    async def generate(request):
        try:
            if request.path == MESSAGES and request.headers.get("anthropic-version") != "2023-06-01":
                raise Refusal("anthropic-version must be 2023-06-01")
            generation = Generation(lab, request.path, await read_body(request))
            generation.check(old_package, prompt_logprobs)
            await generation.admit()
            if generation.live:
                return await _stream(request, generation)
            return reply(await generation.whole())
        except Refusal as refusal:
            return reply(_error(request.path, refusal), refusal.status)

    app.add_routes([web.get("/v1/models", models), *(web.post(path, generate) for path in ID_PREFIXES)])
    return app


@dataclass
class Choice:
    text: str = ""
    tokens: list = field(default_factory=list)
    entries: list = field(default_factory=list)
    """Pairs of a logprob entry and its offset in the text."""
    held: list = field(default_factory=list)
    """The same, for tokens that may yet turn out to be part of a stop string."""
    decoded: bytes = b""
    last: Part | None = None


class Generation:
    """One request, in any of the four protocols."""

    def __init__(self, lab, path, body):
        self.lab, self.path, self.body = lab, path, body
        self.live = bool(body.get("stream"))
        self.n = body.get("n") or 1
        self.echo = path == COMPLETIONS and bool(body.get("echo"))
        self.ids = bool(body.get("return_token_ids"))
        self.include_usage = bool((body.get("stream_options") or {}).get("include_usage"))
        self.top = _count(body, "logprobs" if path == COMPLETIONS else "top_logprobs") or 0
        self.asked = {
            CHAT: bool(body.get("logprobs")),
            COMPLETIONS: body.get("logprobs") is not None,
            RESPONSES: "message.output_text.logprobs" in (body.get("include") or ()),
            MESSAGES: False,
        }[path]
        self.chosen = list(dict.fromkeys(body.get("logprob_token_ids") or ()))
        self.scored = _count(body, "prompt_logprobs")
        if self.scored is None and self.echo and self.asked:
            self.scored = self.top
        self.id, self.created = f"{ID_PREFIXES[path]}-{secrets.token_hex(8)}", int(time.time())
        self.choices = defaultdict(Choice)

    def check(self, old_package, exported):
        body, path = self.body, self.path
        foreign = {
            CHAT: "",
            COMPLETIONS: "top_logprobs tools tool_choice",
            RESPONSES: "logprobs prompt_logprobs previous_response_id",
            MESSAGES: "logprobs top_logprobs return_tokens_as_token_ids prompt_logprobs",
        }[path]
        refused = [*pick(body, f"logit_bias {foreign}")]
        refused += ["logprob_token_ids"] if path == MESSAGES and "logprob_token_ids" in body else []
        refused += ["return_token_ids"] if path != CHAT and self.ids else []
        lacking = "are not available in this model package"
        for wrong, message in (
            (refused, f"{', '.join(refused)} is not supported"),
            (self.n != 1 and path != COMPLETIONS, "n must be 1"),
            ((self.top or self.chosen) and not self.asked, "alternatives need logprobs to be enabled"),
            (len(body.get("logprob_token_ids") or ()) > 128, "logprob_token_ids takes 128 ids at most"),
            (self.chosen and old_package, f"logprob_token_ids {lacking}; re-export to enable them"),
            (set(self.chosen) - set(range(len(tokenizer().pieces))), "an id is outside the vocabulary"),
            (self.live and pick(body, "prompt_logprobs"), "prompt_logprobs cannot be streamed"),
            (self.scored is not None and not exported, f"prompt logprobs {lacking}; use --prompt-logprobs"),
            (path == MESSAGES and body.get("max_tokens") is None, "max_tokens is required"),
        ):
            if wrong:
                raise Refusal(message)
        if (path in (RESPONSES, MESSAGES) and body.get("tools")) or (path == MESSAGES and self.live):
            raise Refusal("the double does not model this request", 501)

    async def admit(self):
        body = self.body
        self.job = {name: _clamp(name, body.get(name)) for name in DEFAULTS} | {"seed": SEED}
        self.job |= pick(body, "seed stop stop_token_ids ignore_eos n stream")
        self.job["logprob_token_ids"] = self.chosen
        if self.path == MESSAGES:
            self.job["stop"] = body.get("stop_sequences") or []
        if self.path == COMPLETIONS:
            self.prompts = self.job["prompt"] = _prompts(body.get("prompt"))
        else:
            self.job |= pick(body, "tools tool_choice response_format add_generation_prompt")
            self.job["messages"] = body.get("messages") if self.path == CHAT else _messages(self.path, body)
            self.prompts = [(await self.lab.post("/tokenize", self.job))["tokens"]]
        longest = max(map(len, self.prompts))
        names = "max_output_tokens" if self.path == RESPONSES else "max_completion_tokens max_tokens"
        limit = next(iter(pick(body, names).values()), min(DEFAULT_MAX_TOKENS, CONTEXT - longest))
        if longest + limit > CONTEXT:
            sizes = f"prompt of {longest} tokens plus an output limit of {limit} tokens"
            raise Refusal(f"{sizes} exceeds this server's context of {CONTEXT} tokens")
        if limit < (0 if self.path == COMPLETIONS else 1):
            raise Refusal("the output limit must be positive")
        self.job["max_tokens"] = limit

    async def parts(self):
        """Each of the lab's parts, with the entries that it releases."""
        if not self.job["max_tokens"]:
            for index in range(len(self.prompts) * self.n):
                part = Part(index, self.prompts[index // self.n], [], [], "", None, "length", None)
                yield part, self.take(part)
            return
        path = COMPLETIONS if self.path == COMPLETIONS else CHAT
        async with aclosing(self.lab.generate(path, self.job)) as parts:
            async for part in parts:
                yield part, self.take(part)

    def take(self, part):
        """A terminating token has no entry, and nor has one that starts inside a stop string."""
        choice = self.choices[part.index]
        choice.text, choice.tokens, choice.last = choice.text + part.text, choice.tokens + part.tokens, part
        steps = list(zip(part.tokens, part.rows, strict=True))
        clipped = isinstance(part.stop_reason, str)
        ends = [*self.job.get("stop_token_ids", ()), tokenizer().eos]
        if part.finish_reason not in (None, "length") and part.tokens[-1] in ends:
            steps.pop()
        for token, row in steps:
            choice.held.append((self.entry(token, row), len(choice.decoded.decode(errors="ignore"))))
            choice.decoded += b"" if token in tokenizer().specials else tokenizer().pieces[token]
        wary = self.job.get("stop") and not self.job.get("tools") and (clipped or not part.finish_reason)
        released = [pair for pair in choice.held if not wary or pair[1] < len(choice.text)]
        del choice.held[: len(released)]
        choice.entries += released
        return released

    def entry(self, token, row):
        top = [(other, row[other]) for other in dict.fromkeys([*self.chosen, token])]
        if not self.chosen:
            top = ranked(row, self.top)
            if len(top) == len(row) and top[-1][0] == token:
                top.pop()  # In a chat, the lab gives rank 20's place to a sample from further down.
        return self.token(token, row[token]) | {"top_logprobs": [self.token(*pair) for pair in top]}

    def token(self, token, logprob):
        as_id = self.body.get("return_tokens_as_token_ids")
        label = f"token_id:{token}" if as_id else tokenizer().decode([token])
        return {"token": label, "logprob": logprob, "bytes": list(tokenizer().pieces[token])}

    def logprobs(self, pairs):
        entries = [entry for entry, _ in pairs]
        if self.path == CHAT:
            return {"content": entries}
        maps = [None if at["top_logprobs"] is None else _by_label(at["top_logprobs"]) for at in entries]
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": maps,
            "text_offset": [offset for _, offset in pairs],
        }

    async def score(self, prompt):
        """The prompt's `prompt_logprobs`, where the actual token follows the top ones, and its entries."""
        job = {"prompt": prompt, "max_tokens": 1, "prompt_logprobs": max(self.scored, self.top)}
        given = (await self.lab.post(COMPLETIONS, job))["choices"][0]["prompt_logprobs"]
        rows, pairs = [None], [(self.token(prompt[0], None) | {"top_logprobs": None}, 0)]
        for token, values in zip(prompt[1:], given[1:], strict=True):
            row = {int(other): value["logprob"] for other, value in values.items()}
            shown = dict([*ranked(row, self.scored), (token, row[token])])
            rows.append(
                {str(at): values[str(at)] | {"decoded_token": tokenizer().decode([at])} for at in shown}
            )
            top = [self.token(*pair) for pair in [*ranked(row, self.top), (token, row[token])]]
            offset = pairs[-1][1] + len(pairs[-1][0]["token"])
            pairs.append((self.token(token, row[token]) | {"top_logprobs": top}, offset))
        return rows, pairs

    def echoed(self, index):
        return tokenizer().decode(self.prompts[index // self.n]) if self.echo else ""

    def shifted(self, index, pairs):
        shift = len(self.echoed(index)) if self.echo else 0
        return [(entry, offset + shift) for entry, offset in pairs]

    def head(self, kind):
        return {"id": self.id, "object": kind, "created": self.created, "model": MODEL}

    def usage(self):
        given, made = sum(map(len, self.prompts)), sum(len(at.tokens) for at in self.choices.values())
        if self.path == MESSAGES:
            cache = {"cache_creation_input_tokens": 0, "cache_read_input_tokens": 0}
            return {"input_tokens": given, "output_tokens": made} | cache
        before, after = ("input", "output") if self.path == RESPONSES else ("prompt", "completion")
        counts = {f"{before}_tokens": given, f"{after}_tokens": made, "total_tokens": given + made}
        return counts | {f"{before}_tokens_details": {"cached_tokens": 0}}

    async def whole(self):
        async for _ in self.parts():
            pass
        if self.path == RESPONSES:
            return self.response()
        if self.path == MESSAGES:
            return self.message()
        return await (self.chat() if self.path == CHAT else self.completion())

    async def chat(self):
        made = self.choices[0]
        message = {"role": "assistant", "content": made.text}
        if made.last.tool_calls:
            message |= {"content": made.text or None, "tool_calls": made.last.tool_calls}
        choice = {"index": 0, "message": message, "finish_reason": self.reason(made.last)}
        result = self.head("chat.completion") | {"choices": [choice], "usage": self.usage()}
        if self.asked:
            choice["logprobs"] = self.logprobs(made.entries)
        if self.scored is not None:
            result["prompt_logprobs"], _ = await self.score(made.last.prompt)
        if self.ids:
            choice["token_ids"] = made.tokens
            result |= {"prompt_token_ids": made.last.prompt, "reused_prompt_tokens": 0}
        return result

    async def completion(self):
        choices = []
        for index, made in sorted(self.choices.items()):
            choice = {"index": index, "text": self.echoed(index) + made.text, "logprobs": None}
            choice["finish_reason"], before = made.last.finish_reason, []
            if self.scored is not None:
                choice["prompt_logprobs"], before = await self.score(made.last.prompt)
            if self.asked:
                after = self.shifted(index, made.entries)
                choice["logprobs"] = self.logprobs(before + after if self.echo else after)
            choices.append(choice)
        return self.head("text_completion") | {"choices": choices, "usage": self.usage()}

    def reason(self, part):
        forced = self.job.get("tool_choice", "auto") not in ("auto", "none")
        return "tool_calls" if forced and part.finish_reason == "stop" else part.finish_reason

    async def chunks(self):
        """Ids, logprobs and text each travel in chunks of their own."""
        chat = self.path == CHAT
        head = self.head("chat.completion.chunk" if chat else "text_completion")
        head |= {"usage": None} if self.include_usage else {}

        def chunk(index, **fields):
            blank = {"delta": {}} if chat else {"text": "", "logprobs": None}
            return head | {"choices": [{"index": index, **blank, "finish_reason": None, **fields}]}

        for index in range(len(self.prompts) * self.n if self.echo else 0):
            yield chunk(index, text=self.echoed(index))
            if self.asked:
                yield chunk(
                    index, logprobs=self.logprobs((await self.score(self.prompts[index // self.n]))[1])
                )
        opened = not chat
        async with aclosing(self.parts()) as parts:
            async for part, pairs in parts:
                if not opened:
                    opened, extra = True, {"prompt_token_ids": part.prompt} if self.ids else {}
                    yield chunk(0, delta={"role": "assistant", "content": ""}) | extra
                if self.ids:
                    yield chunk(0, token_ids=part.tokens)
                if self.asked and pairs:
                    yield chunk(part.index, logprobs=self.logprobs(self.shifted(part.index, pairs)))
                if part.text:
                    yield (
                        chunk(0, delta={"content": part.text}) if chat else chunk(part.index, text=part.text)
                    )
                if part.tool_calls:
                    yield chunk(0, delta={"tool_calls": part.tool_calls})
                if part.finish_reason:
                    extra = {"reused_prompt_tokens": 0} if self.ids else {}
                    extra |= {"usage": self.usage()} if self.ids and not self.include_usage else {}
                    yield chunk(part.index, finish_reason=self.reason(part)) | extra
        if self.include_usage:
            yield head | {"choices": [], "usage": self.usage()}

    def message(self):
        made = self.choices[0]
        stop = made.last.stop_reason if isinstance(made.last.stop_reason, str) else None
        reason = (
            "max_tokens" if made.last.finish_reason == "length" else "stop_sequence" if stop else "end_turn"
        )
        result = {"id": self.id, "type": "message", "role": "assistant", "model": MODEL}
        result["content"] = [{"type": "text", "text": made.text}] if made.text else []
        return result | {"stop_reason": reason, "stop_sequence": stop, "usage": self.usage()}

    def attached(self, pairs):
        return {"logprobs": [entry for entry, _ in pairs]} if self.asked else {}

    def output_text(self, text, pairs):
        return {"type": "output_text", "text": text, "annotations": [], **self.attached(pairs)}

    def item(self, status, content):
        names = {"id": f"item_{self.id}_0", "type": "message", "role": "assistant"}
        return names | {"status": status, "content": content}

    def response(self):
        made = self.choices[0]
        ending = made.last and made.last.finish_reason
        status = {None: "in_progress", "length": "incomplete"}.get(ending, "completed")
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": MODEL,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if ending == "length" else None,
            "output": [self.item(status, [self.output_text(made.text, made.entries)])] if made.text else [],
            "usage": self.usage() if ending else None,
            "store": False,
            "metadata": self.body.get("metadata", {}),
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "text": {"format": {"type": "text"}},
        }

    async def events(self):
        """Those of Responses. Asking for logprobs adds keys to them, but no event."""

        def event(name, **fields):
            return {"type": f"response.{name}", **fields}

        place = {"item_id": f"item_{self.id}_0", "output_index": 0, "content_index": 0}
        made, sent = self.choices[0], 0
        yield event("created", response=self.response())
        yield event("in_progress", response=self.response())
        async with aclosing(self.parts()) as parts:
            async for part, _ in parts:
                if part.text and part.text == made.text:
                    yield event("output_item.added", output_index=0, item=self.item("in_progress", []))
                    yield event("content_part.added", **place, part=self.output_text("", []))
                if part.text:
                    fresh, sent = self.attached(made.entries[sent:]), len(made.entries)
                    yield event("output_text.delta", **place, delta=part.text, **fresh)
        response = self.response()
        for item in response["output"]:
            yield event("output_text.done", **place, text=made.text, **self.attached(made.entries))
            yield event("content_part.done", **place, part=item["content"][0])
            yield event("output_item.done", output_index=0, item=item)
        yield event(response["status"], response=response)


async def _stream(request, generation):
    """Responses names and numbers its events. Neither it nor a failed stream ends with `[DONE]`."""
    named, sent = generation.path == RESPONSES, 0
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})

    async def send(data):
        nonlocal sent
        name = f"event: {data['type']}\n".encode() if named else b""
        data, sent = data | {"sequence_number": sent} if named else data, sent + 1
        await response.write(name + b"data: " + msgspec.json.encode(data) + b"\n\n")

    with suppress(ConnectionResetError):
        await response.prepare(request)
        try:
            async with aclosing(generation.events() if named else generation.chunks()) as events:
                async for event in events:
                    await send(event)
            if not named:
                await response.write(b"data: [DONE]\n\n")
        except Refusal as refusal:
            error = _error(generation.path, refusal)
            if named:
                failed = generation.response() | {"status": "failed"} | error
                error = {"type": "response.failed", "response": failed}
            await send(error)
    return response


def _clamp(name, value):
    bounds = RANGES[name]
    return DEFAULTS[name] if value is None or not bounds else min(max(value, bounds["min"]), bounds["max"])


def _count(body, name):
    count = body.get(name)
    if count is not None and (type(count) is not int or not 0 <= count <= TOP):
        raise Refusal(f"{name} must be an integer from 0 to {TOP}")
    return count


def _prompts(given):
    if not given:
        raise Refusal("the prompt is empty")
    batch = given if isinstance(given, list) and not isinstance(given[0], int) else [given]
    return [tokenizer().encode(prompt) if isinstance(prompt, str) else prompt for prompt in batch]


def _messages(path, body):
    system, turns = (body.get(name) for name in ("instructions", "input"))
    if path == MESSAGES:
        system, turns = body.get("system"), body.get("messages")
    turns = [{"role": "user", "content": turns}] if isinstance(turns, str) else turns or []
    turns = [{"role": "system", "content": system}, *turns] if system else turns
    return [{"role": turn.get("role"), "content": _text(turn.get("content") or "")} for turn in turns]


def _text(content):
    if isinstance(content, str):
        return content
    return [{"type": "text", "text": part.get("text")} for part in content]


def _by_label(entries):
    """Where two tokens have the same text, the first keeps it."""
    values = {}
    for entry in entries:
        values.setdefault(entry["token"], entry["logprob"])
    return values


def _error(path, refusal):
    kind = "invalid_request_error" if refusal.status < 500 else "server_error"
    error = {"type": kind, "message": str(refusal)}
    if path == MESSAGES:
        return {"type": "error", "error": error}
    return {"error": error | {"param": None, "code": kind}}
