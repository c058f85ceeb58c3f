"""SGLang 0.5.23's wire behaviour, in front of a lab.

Where it falls short of the real server:

- Output logprobs are rebuilt from the lab's top 20, so their normaliser is an estimate unless the
  temperature is 0 or 1 and nothing is biased or penalised. A chat draw outside the top 19 leaves 19
  alternatives, and there are never more than 20.
- The lab's repetition penalty also counts the prompt, and its effect on logprobs is only approximated.
- With no adapter loaded, a colon in a model's name is ignored, as by releases from before `base:adapter`.
- Seeds always work, as under `--enable-deterministic-inference`.
- Scoring never reads the prefix cache. `echo` is ignored, and `/generate` takes one prompt, unstreamed.
"""

import hashlib
import math
import secrets
import time
from collections import Counter, defaultdict
from dataclasses import replace

from aiohttp import web

from tests.doubles.lab_client import (
    CHAT,
    COMPLETIONS,
    TOP,
    Lab,
    Refusal,
    alternatives,
    pick,
    ranked,
    read_body,
    refusals,
    reply,
    stream,
    tokenizer,
)

PRIORITIES = web.AppKey("priorities", list)
"""Each request's path and the priority that the scheduler gave it: None without priority scheduling."""

LOADED = web.AppKey("loaded", dict)
"""What a swap of weights has changed. Only `/model_info` shows it."""

LOWEST_PRIORITY = -(2**63)
TYPICAL_LOG_NORMALISER = 14
"""Turns a logprob of `tiny` into roughly its logit, which the lab does not show."""

SAMPLING = (
    "temperature top_p top_k min_p presence_penalty frequency_penalty repetition_penalty logit_bias "
    "n stop stop_token_ids ignore_eos skip_special_tokens"
)
NATIVE_SAMPLING = (
    f"{SAMPLING} max_new_tokens min_new_tokens sampling_seed no_stop_trim stop_regex json_schema regex ebnf "
    "structural_tag spaces_between_special_tokens stream_interval custom_params beam_width watermark choice"
)
CONVERSATION = "messages tools tool_choice"


def create_app(lab_url, *, original_logprobs=False, priority_scheduling=False, parser=False):
    """`parser` stands for `--tool-call-parser`. A request with tools is always served as if it were set."""
    app = web.Application(middlewares=[refusals(_flat)], client_max_size=1 << 26)
    app[PRIORITIES], app[LOADED] = [], {}
    server = _Server(Lab(lab_url, app), original_logprobs, priority_scheduling, parser)
    app.router.add_get("/v1/models", server.models)
    app.router.add_get("/server_info", server.server_info)
    app.router.add_get("/model_info", server.model_info)
    app.router.add_post(CHAT, server.openai)
    app.router.add_post(COMPLETIONS, server.openai)
    app.router.add_post("/generate", server.generate)
    for prefix in ("", "/v1"):
        app.router.add_post(f"{prefix}/tokenize", server.tokenize)
        app.router.add_post(f"{prefix}/detokenize", server.detokenize)
    return app


class _Server:
    def __init__(self, lab, original_logprobs, priority_scheduling, parser):
        self.lab = lab
        self.original = original_logprobs
        self.priority_scheduling = priority_scheduling
        self.parser = parser

    async def models(self, request):
        cards = [
            {name: card[name] for name in ("id", "object", "created", "parent", "max_model_len")}
            | {"owned_by": "sglang", "root": card["id"]}
            for card in (await self.lab.get("/v1/models"))["data"]
        ]
        return reply({"object": "list", "data": cards})

    async def model_info(self, request):
        about = {"is_generation": True, "model_type": "llama"}
        return reply(await self._identity() | about | request.app[LOADED])

    async def server_info(self, request):
        return reply(
            await self._identity()
            | {
                "context_length": None,
                "enable_lora": len((await self.lab.get("/v1/models"))["data"]) > 1,
                "sampling_defaults": "model",
                "enable_priority_scheduling": self.priority_scheduling,
                "schedule_low_priority_values_first": False,
                "abort_on_priority_when_disabled": False,
                "default_priority_value": None,
                "enable_deterministic_inference": True,
                "speculative_algorithm": None,
                "internal_states": [{}],
                "version": "0.5.23",
            }
        )

    async def tokenize(self, request):
        body = await read_body(request)
        if (body.get("prompt") is None) == (body.get("messages") is None):
            raise Refusal("Give either 'prompt' or 'messages'.")
        answer = await self.lab.post("/tokenize", pick(body, f"prompt add_generation_prompt {CONVERSATION}"))
        return reply(pick(answer, "tokens count max_model_len"))

    async def detokenize(self, request):
        body = await read_body(request)
        if not isinstance(tokens := body.get("tokens"), list):
            raise Refusal("'tokens' must be a list.")
        hidden = tokenizer().specials if body.get("skip_special_tokens", True) else ()

        async def decode(ids):
            shown = [token for token in ids if token not in hidden]
            return (await self.lab.post("/detokenize", {"tokens": shown}))["prompt"]

        batched = tokens and isinstance(tokens[0], list)
        return reply({"text": [await decode(ids) for ids in tokens] if batched else await decode(tokens)})

    async def openai(self, request):
        body, chat = await read_body(request), request.path == CHAT
        if chat and body.get("stream"):
            for name in ("return_prompt_token_ids", "return_token_ids", "return_meta_info"):
                if body.get(name):
                    raise Refusal(f"{name} is not supported with streaming.")
        for side in ("input", "output"):
            if request.headers.get(f"x-sglext-return-{side}-ids") == "1":
                body[f"return_{side}_ids_in_sglext"] = True
        own = f"{CONVERSATION} max_completion_tokens" if chat else "prompt"
        asked = pick(body, f"{own} stream seed max_tokens min_tokens response_format")
        asked |= _sampling(body) | await self._admit(request, body)
        parts = self._parts(request.path, asked, body)
        if not body.get("stream"):
            return reply(_whole(body, [part async for part in parts], chat))
        chunks = _chunks(body, parts, chat, parser=self.parser or bool(body.get("tools")))
        return await stream(request, chunks, lambda refusal: {"error": _flat(refusal)})

    async def generate(self, request):
        body = await read_body(request)
        if unknown := (body.get("sampling_params") or {}).keys() - NATIVE_SAMPLING.split():
            return reply({"error": f"unknown field `{min(unknown)}`"}, 400)
        try:
            return reply(await self._generate(request, body))
        except Refusal as refusal:
            if refusal.status >= 500:
                raise
            return reply({"error": {"message": str(refusal)}}, 400)

    async def _generate(self, request, body):
        params = body.get("sampling_params") or {}
        prompt = body.get("input_ids") or tokenizer().encode(body.get("text") or "")
        base = {"prompt": prompt} | await self._admit(request, body)
        start = body.get("logprob_start_len") if body.get("return_logprob") else None
        start = len(prompt) if start in (None, -1) else start
        if start > len(prompt):
            raise Refusal(f"logprob_start_len is {start}, but there are {len(prompt)} input tokens.")
        length = params.get("max_new_tokens", 128)
        asked = base | _sampling(params) | {"n": 1, "max_tokens": length or 1}
        asked |= {"seed": params.get("sampling_seed"), "min_tokens": params.get("min_new_tokens")}
        if length:
            [part] = [part async for part in self.lab.generate(COMPLETIONS, asked)]
        tokens, text, cached = (part.tokens, part.text, part.cached_tokens) if length else ([], "", 0)
        stopped = length and part.finish_reason == "stop"
        ending = (
            {"type": "stop", "matched": _matched(part)} if stopped else {"type": "length", "length": length}
        )
        meta = {
            "id": secrets.token_hex(16),
            "finish_reason": ending,
            "prompt_tokens": len(prompt),
            "completion_tokens": len(tokens),
            "cached_tokens": min(cached, start),
            "weight_version": "default",
            "num_retractions": 0,
        }
        if body.get("return_logprob"):
            inputs = await self._score(base, start)
            outputs = part.rows if length else []
            if chosen := body.get("token_ids_logprob"):
                rows = [*inputs[1:], *outputs]
                await self._widen(base, prompt + tokens, rows, chosen)
            drawn = Counter()
            outputs = [self._processed(row, params, drawn) for row in outputs]
            meta |= _triples("input", prompt[start:], inputs, body) | _triples(
                "output", tokens, outputs, body
            )
            meta["output_token_logprobs_length"] = len(tokens)
        return {"text": text, "output_ids": tokens, "meta_info": meta}

    async def _score(self, base, start):
        """A row for each position from `start`. The first is None, wherever that is."""
        if start == len(base["prompt"]):
            return []
        answer = await self.lab.post(COMPLETIONS, base | {"max_tokens": 1, "prompt_logprobs": TOP})
        rows = answer["choices"][0]["prompt_logprobs"][start + 1 :]
        return [None, *({int(token): entry["logprob"] for token, entry in row.items()} for row in rows)]

    async def _widen(self, base, tokens, rows, chosen):
        """Adds the `chosen` ids to `rows`, which belong to the last of `tokens`."""
        for position, row in enumerate(rows, len(tokens) - len(rows)):
            missing = [token for token in dict.fromkeys(chosen) if token not in row]
            for at in range(0, len(missing), 128):
                asked = {"prompt": tokens[:position], "max_tokens": 1, "temperature": 0}
                asked["logprob_token_ids"] = missing[at : at + 128]
                async for part in self.lab.generate(COMPLETIONS, base | asked):
                    row.update({token: part.rows[0][token] for token in asked["logprob_token_ids"]})

    async def _identity(self):
        card = (await self.lab.get("/v1/models"))["data"][0]
        return {
            "model_path": card["root"],
            "tokenizer_path": card["root"],
            "served_model_name": card["id"],
            "preferred_sampling_params": None,
            "weight_version": "default",
            "reasoning_parser": None,
            "tool_call_parser": "hermes" if self.parser else None,
        }

    async def _admit(self, request, body):
        """Notes the priority, and returns the lab's fields for the adapter and the cache partition."""
        priority = LOWEST_PRIORITY if body.get("priority") is None else body["priority"]
        request.app[PRIORITIES].append((request.path, priority if self.priority_scheduling else None))
        adapter = str(body.get("model")).partition(":")[2] or body.get("lora_path")
        if adapter and len((await self.lab.get("/v1/models"))["data"]) == 1:
            adapter = None
        fields = {"model": adapter}
        keys = [body.get("cache_salt") or None, body.get("extra_key") or None]
        if any(keys):
            fields["cache_salt"] = hashlib.sha256(repr(keys).encode()).hexdigest()
        return fields

    async def _parts(self, path, asked, body):
        """The scheduler's steps. While the text ends in what may become a stop string, it holds them back."""
        stops = (body.get("stop") or []) if body.get("stream") else []
        stops = [stops] if isinstance(stops, str) else stops
        if stops:
            asked = asked | {"include_stop_str_in_output": True}
        openings = tuple(stop[:end] for stop in stops for end in range(1, len(stop) + 1))
        held, drawn = {}, defaultdict(Counter)
        async for part in self.lab.generate(path, asked):
            part.rows = [self._processed(row, body, drawn[part.index]) for row in part.rows]
            trim = stops and not body.get("no_stop_trim")
            if trim and isinstance(part.stop_reason, int):
                part.text = ""
            if last := held.pop(part.index, None):
                part = replace(
                    part,
                    tokens=last.tokens + part.tokens,
                    rows=last.rows + part.rows,
                    text=last.text + part.text,
                )
            if trim and isinstance(part.stop_reason, str):
                part.text = part.text.removesuffix(part.stop_reason)
            if part.text.endswith(openings) and not (part.finish_reason or part.tool_calls):
                held[part.index] = part
            else:
                yield part

    def _processed(self, row, params, drawn):
        """A raw row after penalties, bias and temperature. Counts its token in `drawn`."""
        token = next(iter(row))
        if None in row.values():
            return row
        temperature = 1 if self.original else params.get("temperature") or 1
        bias, repetition = params.get("logit_bias") or {}, params.get("repetition_penalty") or 1
        scores = {}
        for other, logprob in row.items():
            if count := drawn[other]:
                logit = logprob + TYPICAL_LOG_NORMALISER
                logprob += (logit / repetition if logit > 0 else logit * repetition) - logit
                logprob -= (params.get("presence_penalty") or 0) + count * (
                    params.get("frequency_penalty") or 0
                )
            scores[other] = (logprob + bias.get(str(other), 0)) / temperature
        drawn[token] += 1
        if scores != row:
            # The mass outside the row is spread over tokens a little less likely than its edge.
            rest, edge = 1 - sum(map(math.exp, row.values())), ranked(row, TOP - 1)[-1][1] - 1
            terms = [*scores.values()]
            if rest > 1e-6 and edge > -100:
                terms.append(math.log(rest) - edge + edge / temperature)
            peak = max(terms)
            normaliser = peak + math.log(sum(math.exp(term - peak) for term in terms))
            scores = {other: score - normaliser for other, score in scores.items()}
        return scores


def _sampling(params):
    fields = pick(params, SAMPLING)
    if fields.get("top_k") == 0:
        raise Refusal("top_k must be -1 or at least 1.")
    if not 0 < fields.get("repetition_penalty", 1) <= 2:
        raise Refusal("repetition_penalty must be in (0, 2].")
    if fields.get("temperature") == 0 and fields.get("n", 1) > 1:
        fields |= {"temperature": 1, "top_k": 1}
    return fields | {"include_stop_str_in_output": bool(params.get("no_stop_trim"))}


def _flat(refusal):
    status = refusal.status if refusal.status >= 500 else 400
    kind = "BadRequest" if status == 400 else "InternalServerError"
    return {"object": "error", "message": str(refusal), "type": kind, "param": None, "code": status}


def _matched(part):
    if part.stop_reason is None and part.finish_reason and part.tokens[-1] == tokenizer().eos:
        return tokenizer().eos
    return part.stop_reason


def _text(token):
    return tokenizer().pieces[token].decode(errors="replace")


def _label(token):
    """Completions have no `bytes`, so a fragment of a character is spelt in Latin-1."""
    return tokenizer().pieces[token].decode("latin-1") if "\ufffd" in _text(token) else _text(token)


def _triples(side, tokens, rows, body):
    def triple(token, logprob):
        return [logprob, token, _text(token) if body.get("return_text_in_logprobs") else None]

    last = len(tokenizer().pieces) - 1
    fields = {
        f"{side}_token_logprobs": [
            triple(0 if side == "input" and token >= last else token, row and row[token])
            for token, row in zip(tokens, rows, strict=True)
        ]
    }
    if count := min(body.get("top_logprobs_num") or 0, TOP):
        fields[f"{side}_top_logprobs"] = [
            row and [triple(*top) for top in ranked(row, count)] for row in rows
        ]
    if chosen := body.get("token_ids_logprob"):
        fields[f"{side}_token_ids_logprobs"] = [
            row and [triple(token, row[token]) for token in chosen] for row in rows
        ]
    return fields


def _chat_logprobs(body, part):
    def entry(token, logprob):
        return {"token": _text(token), "bytes": list(tokenizer().pieces[token]), "logprob": logprob}

    if not body.get("logprobs"):
        return None
    count = body.get("top_logprobs") or 0
    content = [
        entry(token, row[token]) | {"top_logprobs": [entry(*top) for top in alternatives(row, count)]}
        for token, row in zip(part.tokens, part.rows, strict=True)
    ]
    return {"content": content}


def _chat_choice(body, part):
    message = {"role": "assistant", "content": part.text, "reasoning_content": None}
    if part.tool_calls:
        message["tool_calls"] = [call | {"index": at} for at, call in enumerate(part.tool_calls)]
    choice = {"index": part.index, "message": message, "logprobs": _chat_logprobs(body, part)}
    choice |= _ending(part, called=bool(part.tool_calls))
    if body.get("return_token_ids") or body.get("return_prompt_token_ids"):
        choice["prompt_token_ids"] = part.prompt
    if body.get("return_token_ids"):
        choice["response_token_ids"] = part.tokens
    return choice


def _completion_choice(body, part, first=True):
    logprobs = None
    if (count := body.get("logprobs")) is not None:
        tops = [{_label(token): value for token, value in ranked(row, count)} for row in part.rows]
        logprobs = {
            "text_offset": [-1] * len(part.tokens),
            "token_logprobs": [row[token] for token, row in zip(part.tokens, part.rows, strict=True)],
            "tokens": [_label(token) for token in part.tokens],
            "top_logprobs": tops if count else [],
        }
    choice = {"index": part.index, "text": part.text, "logprobs": logprobs} | _ending(part)
    if body.get("return_token_ids"):
        choice |= {"token_ids": part.tokens} | ({"prompt_token_ids": part.prompt} if first else {})
    return choice


def _ending(part, called=False):
    reason = "tool_calls" if called and part.finish_reason == "stop" else part.finish_reason
    return {"finish_reason": reason, "matched_stop": _matched(part)}


def _totals(body, parts, chat):
    """The usage, and the `sglext` field if there is one."""
    prompts = {part.index: part.prompt for part in parts}
    outputs = [[] for _ in prompts]
    for part in parts:
        outputs[part.index] += part.tokens
    given = sum(len(prompt) for index, prompt in prompts.items() if index % (body.get("n") or 1) == 0)
    made = sum(map(len, outputs))
    usage = {"prompt_tokens": given, "total_tokens": given + made, "completion_tokens": made}
    usage |= {"prompt_tokens_details": None, "reasoning_tokens": 0}
    ids = {"input_ids": prompts[0], "output_ids": outputs}
    ids = {name: value for name, value in ids.items() if chat and body.get(f"return_{name}_in_sglext")}
    return usage, {"sglext": ids} if ids else {}


def _envelope(body, kind):
    model = body.get("model", "default")
    return {"id": secrets.token_hex(16), "object": kind, "created": int(time.time()), "model": model}


def _whole(body, parts, chat):
    usage, extension = _totals(body, parts, chat)
    return {
        **_envelope(body, "chat.completion" if chat else "text_completion"),
        "choices": [(_chat_choice if chat else _completion_choice)(body, part) for part in parts],
        "usage": usage,
        "metadata": {"weight_version": "default"},
        **extension,
    }


async def _chunks(body, parts, chat, parser):
    """Each choice has an id of its own, and the closing chunks take that of the last step."""
    envelopes, seen = {}, []

    def chunk(part, delta, **fields):
        choice = {"index": part.index, "delta": {"reasoning_content": None} | delta}
        choice |= dict.fromkeys(("logprobs", "finish_reason", "matched_stop"))
        return envelope | {"choices": [choice | fields]}

    async for part in parts:
        seen.append(part)
        if first := part.index not in envelopes:
            envelopes[part.index] = _envelope(body, "chat.completion.chunk" if chat else "text_completion")
        envelope = envelopes[part.index]
        if not chat:
            yield envelope | {"choices": [_completion_choice(body, part, first)], "usage": None}
            continue
        if first:
            yield chunk(part, {"role": "assistant", "content": ""})
        logprobs = _chat_logprobs(body, part)
        attach = part.text and not (body.get("tools") and body.get("tool_choice") != "none")
        if part.text:
            yield chunk(part, {"content": part.text}, logprobs=logprobs if attach else None)
        if part.tool_calls:
            yield chunk(part, {"role": None, "content": None, "tool_calls": part.tool_calls})
        if parser and logprobs and not attach:
            yield chunk(part, {}, logprobs=logprobs)
    callers = {part.index for part in seen if part.tool_calls}
    for part in seen:
        if chat and part.finish_reason:
            yield chunk(part, {}, **_ending(part, part.index in callers))
    usage, extension = _totals(body, seen, chat)
    if extension:
        yield envelope | {"choices": [], "usage": None} | extension
    if (body.get("stream_options") or {}).get("include_usage"):
        usage = {name: count for name, count in usage.items() if chat or count is not None}
        yield envelope | {"choices": [], "usage": usage}
