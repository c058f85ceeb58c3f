"""The Messages API of `vllm_apis`: a request as a chat, and the chat's reply as a message."""

import json
import zlib
from contextlib import suppress

import msgspec

from tests.doubles.lab_client import Refusal, pick
from tests.doubles.vllm_responses import chat_call, text_parts

_SAMPLING = "model max_tokens temperature top_p top_k cache_salt"


class Message:
    """One request to the Messages API. Fields that ask for ids or logprobs are ignored, as is a seed."""

    def __init__(self, body, repeatable):
        system = [{"role": "system", "content": text_parts(body["system"])}] if body.get("system") else []
        self.chat = pick(body, _SAMPLING) | {
            "messages": system + [turn for message in body["messages"] for turn in self._turns(message)],
            "max_tokens": body["max_tokens"],
            "stop": body.get("stop_sequences"),
            "seed": zlib.crc32(msgspec.json.encode(body["messages"])) if repeatable else None,
        }
        if tools := body.get("tools"):
            choice = body.get("tool_choice") or {"type": "auto"}
            choices = {"auto": "auto", "none": "none", "any": "required", "tool": {"function": choice}}
            self.chat["tool_choice"] = choices[choice["type"]]
            self.chat["tools"] = [
                {"function": pick(tool, "name description") | {"parameters": tool["input_schema"]}}
                for tool in tools
            ]
        if shape := (body.get("output_config") or {}).get("format"):
            self.chat["response_format"] = {"type": "json_schema", "json_schema": shape}

    @staticmethod
    def _turns(message):
        if isinstance(message["content"], str):
            return [pick(message, "role content")]
        results, calls, rest = [], [], []
        for block in message["content"]:
            if block["type"] == "tool_result":
                results.append({"role": "tool", "content": text_parts(block.get("content") or "")})
            elif block["type"] == "tool_use":
                calls.append(chat_call(block["id"], block["name"], json.dumps(block["input"])))
            else:
                rest.append(block)
        own = {"role": message["role"], "content": text_parts(rest), "tool_calls": calls}
        return results + ([own] if rest or calls else [])

    async def whole(self, completion):
        (choice,) = completion["choices"]
        text, calls = choice["message"]["content"], choice["message"].get("tool_calls") or []
        blocks = [{"type": "text", "text": text or ""}] if text or not calls else []
        for call in calls:
            try:
                blocks.append(
                    self._tool_use(call) | {"input": msgspec.json.decode(call["function"]["arguments"])}
                )
            except msgspec.DecodeError as error:
                raise Refusal(str(error)) from None
        ending = self._ending(choice, calls[-1]["function"]["arguments"] if calls else None)
        message = self._envelope(completion) | {"content": blocks, "usage": self._usage(completion["usage"])}
        return message | pick(ending, "stop_reason stop_sequence")

    async def events(self, chunks):
        first = await anext(chunks)
        message = self._envelope(first) | {"content": [], "stop_reason": None, "stop_sequence": None}
        usage = {"input_tokens": len(first["prompt_token_ids"]), "output_tokens": 0}
        yield {"type": "message_start", "message": message | {"usage": usage}}
        blocks, arguments = [], None

        def stop():
            return [{"type": "content_block_stop", "index": len(blocks) - 1}] if blocks else []

        def start(block):
            events = [*stop(), {"type": "content_block_start", "content_block": block, "index": len(blocks)}]
            blocks.append(block)
            return events

        def delta(**fields):
            return [{"type": "content_block_delta", "delta": fields, "index": len(blocks) - 1}]

        async for chunk in chunks:
            events = []
            for choice in chunk["choices"]:
                if text := choice["delta"].get("content"):
                    if not blocks or blocks[-1]["type"] != "text":
                        events += start({"type": "text", "text": ""})
                    events += delta(type="text_delta", text=text)
                for call in choice["delta"].get("tool_calls") or ():
                    if call.get("id"):
                        events += start(self._tool_use(call))
                        arguments = ""
                    if fragment := call["function"].get("arguments"):
                        events += delta(type="input_json_delta", partial_json=fragment)
                        arguments += fragment
            for event in events:
                yield event
        ending = {"delta": self._ending(choice, arguments), "usage": self._usage(chunk["usage"])}
        for event in (*stop(), {"type": "message_delta", **ending}, {"type": "message_stop"}):
            yield event

    @staticmethod
    def _envelope(completion):
        return {"id": completion["id"], "type": "message", "role": "assistant", "model": completion["model"]}

    @staticmethod
    def _tool_use(call):
        return {"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": {}}

    @staticmethod
    def _ending(choice, last_arguments):
        """A stop string is the reason only if it cut the last call short, or there was no call."""
        matched = choice["stop_reason"] if isinstance(choice["stop_reason"], str) else None
        if choice["finish_reason"] == "length":
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        with suppress(msgspec.DecodeError):
            msgspec.json.decode(last_arguments or "")
            matched = None
        called = last_arguments is not None or choice["finish_reason"] == "tool_calls"
        reason = "stop_sequence" if matched else "tool_use" if called else "end_turn"
        return {"stop_reason": reason, "stop_sequence": matched}

    @staticmethod
    def _usage(usage):
        read, written = (
            usage["prompt_tokens_details"][name] for name in ("cached_tokens", "created_cache_tokens")
        )
        return {
            "input_tokens": max(0, usage["prompt_tokens"] - read - written),
            "output_tokens": usage["completion_tokens"],
            "cache_creation_input_tokens": written,
            "cache_read_input_tokens": read,
        }
