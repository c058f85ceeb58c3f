"""The Responses API of `vllm_apis`: a request as a chat, and the chat's reply as a response."""

import secrets
import time

from tests.doubles.lab_client import Refusal, pick

LOGPROBS = "message.output_text.logprobs"

_SAMPLING = """model temperature top_p top_k min_p seed stop stop_token_ids ignore_eos logit_bias
    presence_penalty frequency_penalty repetition_penalty skip_special_tokens include_stop_str_in_output
    cache_salt"""


def _new_id(prefix):
    return f"{prefix}_{secrets.token_hex(8)}"


def text_parts(content, kinds=("text",)):
    if isinstance(content, str):
        return content
    if any(part["type"] not in kinds for part in content):
        raise Refusal("This model takes only text.")
    return [{"type": "text", "text": part["text"]} for part in content]


def chat_call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _entries(choice):
    return (choice.get("logprobs") or {}).get("content") or []


class Response:
    """One request to the Responses API."""

    def __init__(self, body, lab):
        if body.get("previous_response_id"):
            raise Refusal(f"Response with id '{body['previous_response_id']}' not found.", 404)
        self._body, self._lab = body, lab
        self._id, self._created = _new_id("resp"), int(time.time())
        items = (
            [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
        )
        system = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
        self.chat = pick(body, _SAMPLING) | {
            "messages": system + [self._turn(item) for item in items],
            "max_tokens": body.get("max_output_tokens"),
        }
        if tools := body.get("tools"):
            choice = body.get("tool_choice") or "auto"
            self.chat["tool_choice"] = {"function": choice} if isinstance(choice, dict) else choice
            self.chat["tools"] = [{"function": tool} for tool in tools if tool["type"] == "function"]
        if shape := (body.get("text") or {}).get("format"):
            self.chat["response_format"] = {"type": shape["type"]} | (
                {"json_schema": shape} if "schema" in shape else {}
            )
        if LOGPROBS in (body.get("include") or ()):
            self.chat |= {"logprobs": True, "top_logprobs": body.get("top_logprobs") or 0}

    @staticmethod
    def _turn(item):
        if item.get("type") == "function_call":
            call = chat_call(item["call_id"], item["name"], item["arguments"])
            return {"role": "assistant", "tool_calls": [call]}
        role, content = ("tool", item["output"]) if "output" in item else (item["role"], item["content"])
        return {"role": role, "content": text_parts(content, ("input_text", "output_text"))}

    async def whole(self, completion):
        (choice,) = completion["choices"]
        message, output = choice["message"], []
        if message["content"]:  # Without text, vLLM has nowhere to put the logprobs.
            output.append(
                self._message_item() | {"content": [self._part(message["content"], _entries(choice))]}
            )
        output += [self._call_item(call) for call in message.get("tool_calls") or ()]
        output = [item | {"status": "completed"} for item in output]
        ids = completion["prompt_token_ids"], choice["token_ids"]
        return await self._finished(output, choice["finish_reason"], completion["usage"], *ids)

    async def events(self, chunks):
        number = 0
        async for kind, fields in self._events(chunks):
            yield fields | {"sequence_number": number, "type": f"response.{kind}"}
            number += 1

    async def _events(self, chunks):
        prompt = (await anext(chunks))["prompt_token_ids"]
        yield "created", {"response": self._envelope()}
        yield "in_progress", {"response": self._envelope()}
        output, tokens, finish_reason = [], [], None
        async for chunk in chunks:
            for choice in chunk["choices"]:
                tokens += choice["token_ids"]
                finish_reason = choice["finish_reason"]
                for event in self._write(output, choice):
                    yield event
        for event in self._close(output):
            yield event
        # A reply that ran out of tokens ends with this event too, though its status is "incomplete".
        yield (
            "completed",
            {"response": await self._finished(output, finish_reason, chunk["usage"], prompt, tokens)},
        )

    def _write(self, output, choice):
        """A token that gives no text, such as the end token, loses its logprobs."""
        if text := choice["delta"].get("content"):
            if not output or output[-1]["type"] != "message":
                yield from self._open(output, self._message_item())
                output[-1]["content"] = [self._part("", [])]
                yield (
                    "content_part.added",
                    self._place(output) | {"part": self._part("", []) | {"logprobs": []}},
                )
            (part,) = output[-1]["content"]
            part |= self._part(part["text"] + text, (part["logprobs"] or []) + _entries(choice))
            short = [
                pick(entry, "token logprob")
                | {"top_logprobs": [pick(top, "token logprob") for top in entry["top_logprobs"]]}
                for entry in _entries(choice)
            ]
            yield "output_text.delta", self._place(output) | {"delta": text, "logprobs": short}
        for call in choice["delta"].get("tool_calls") or ():
            if call.get("id"):
                yield from self._open(output, self._call_item(call) | {"arguments": ""})
            if arguments := call["function"].get("arguments"):
                output[-1]["arguments"] += arguments
                yield "function_call_arguments.delta", self._place(output) | {"delta": arguments}

    def _open(self, output, item):
        yield from self._close(output)
        output.append(item)
        yield "output_item.added", {"item": dict(item), "output_index": len(output) - 1}

    def _close(self, output):
        if not output:
            return
        item, place = output[-1], self._place(output)
        if item["type"] == "message":
            yield "output_text.done", place | {"text": item["content"][0]["text"], "logprobs": []}
            yield "content_part.done", place | {"part": item["content"][0]}
        else:
            yield "function_call_arguments.done", place | pick(item, "arguments name")
        item["status"] = "completed"
        yield "output_item.done", {"item": item, "output_index": len(output) - 1}

    @staticmethod
    def _place(output):
        place = {"item_id": output[-1]["id"], "output_index": len(output) - 1}
        return place | ({"content_index": 0} if output[-1]["type"] == "message" else {})

    @staticmethod
    def _part(text, entries):
        return {"annotations": [], "text": text, "type": "output_text", "logprobs": entries or None}

    @staticmethod
    def _message_item():
        item = {"id": _new_id("msg"), "content": [], "role": "assistant", "status": "in_progress"}
        return item | {"type": "message", "phase": None}

    @staticmethod
    def _call_item(call):
        item = {"id": _new_id("fc"), "call_id": call["id"], "type": "function_call", "status": "in_progress"}
        return item | pick(call["function"], "name arguments") | {"namespace": None}

    def _envelope(self):
        defaults = {
            **dict.fromkeys(("instructions", "metadata", "model", "max_output_tokens", "max_tool_calls")),
            **dict.fromkeys(("previous_response_id", "prompt", "reasoning", "text", "top_logprobs", "user")),
            **{"temperature": 1.0, "top_p": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0},
            **{
                "parallel_tool_calls": True,
                "tools": [],
                "tool_choice": "auto" if "tools" in self.chat else "none",
            },
            **{"background": False, "service_tier": "auto", "truncation": "disabled"},
        }
        return {
            **{"id": self._id, "created_at": self._created, "object": "response"},
            **{"status": "in_progress", "output": []},
            **defaults,
            **pick(self._body, " ".join(defaults)),
            **dict.fromkeys(("incomplete_details", "usage", "kv_transfer_params", "ec_transfer_params")),
            **dict.fromkeys(("input_messages", "output_messages")),
        }

    async def _finished(self, output, finish_reason, usage, prompt, tokens):
        response = self._envelope() | {"status": "completed", "output": output}
        if finish_reason == "length":
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        cache = usage["prompt_tokens_details"]
        response["usage"] = {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": {
                "cached_tokens": cache["cached_tokens"],
                "cache_write_tokens": cache["created_cache_tokens"],
                **{"input_tokens_per_turn": [], "cached_tokens_per_turn": []},
            },
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {
                **{"reasoning_tokens": 0, "tool_output_tokens": 0},
                **{"output_tokens_per_turn": [], "tool_output_tokens_per_turn": []},
            },
            "total_tokens": usage["total_tokens"],
        }
        if self._body.get("enable_response_messages"):
            for name, ids in (("input_messages", prompt), ("output_messages", tokens)):
                text = (await self._lab.post("/detokenize", {"tokens": ids}))["prompt"]
                response[name] = [{"message": text, "tokens": ids, "type": "raw_message_tokens"}]
        return response
