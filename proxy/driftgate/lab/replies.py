"""The engine's outputs as vLLM's reply bodies and stream chunks."""

import math
import secrets
import time
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import ClassVar, Generic, TypeVar

from driftgate.lab.bodies import ApiError
from driftgate.lab.checkpoint import Tokenizer
from driftgate.lab.config import Faults
from driftgate.lab.logprobs import Json, LogprobWriter
from driftgate.lab.parsers import MessageParser
from driftgate.lab.protocol import ChatRequest, CompletionRequest, GenerationRequest
from driftgate.lab.sequence import Job, Output

Request = TypeVar("Request", bound=GenerationRequest)

DROP_SPACE_EVERY = 4


class Reply(ABC, Generic[Request]):
    """Builds one reply. `add` every output. Call `chunks` after each to stream, or `whole` at the end."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self,
        request: Request,
        jobs: list[Job],
        tokenizer: Tokenizer,
        model: str,
        fingerprint: str,
        faults: Faults,
    ) -> None:
        self.request = request
        self.jobs = jobs
        self._tokenizer = tokenizer
        self._model = model
        self._faults = faults
        self._fingerprint = fingerprint
        self._id = f"{self.id_prefix}-{secrets.token_hex(8)}"
        self._created = int(time.time())
        self._outputs: list[list[Output]] = [[] for _ in jobs]
        self._writers = [LogprobWriter(tokenizer, request.return_tokens_as_token_ids) for _ in jobs]
        self._include_usage = bool(request.stream_options and request.stream_options.include_usage)

    def add(self, output: Output) -> None:
        self._outputs[output.index].append(output)

    def opening_chunks(self) -> list[Json]:
        return []

    def chunks(self, output: Output) -> list[Json]:
        """One chunk, or none if the output holds nothing for this client."""
        if self._faults.drop_spaces and len(self._outputs[output.index]) % DROP_SPACE_EVERY == 0:
            output = replace(output, text=output.text.removeprefix(" "))
        if (choice := self._chunk_choice(output)) is None:
            return []
        chunk = self._envelope(self.chunk_object, [choice])
        if output.finish_reason and not self._include_usage:
            chunk["system_fingerprint"] = self._fingerprint
        return [chunk]

    def closing_chunks(self) -> list[Json]:
        if not self._include_usage:
            return []
        usage = self._usage()
        details = usage["prompt_tokens_details"]
        usage["prompt_tokens_details"] = {name: count for name, count in details.items() if count is not None}
        return [
            self._envelope(self.chunk_object, []) | {"usage": usage, "system_fingerprint": self._fingerprint}
        ]

    def whole(self) -> Json:
        rows = (output.row for outputs in self._outputs for output in outputs if output.row)
        if any(math.isnan(row.logprobs[row.token]) for row in rows):
            raise ApiError("Out of range float values are not JSON compliant: nan")
        usage: Json = {**self._usage(), "completion_tokens_details": None}
        usage["prompt_tokens_details"]["multimodal_tokens"] = None
        return {
            **self._envelope(self.whole_object, [self._whole_choice(outputs) for outputs in self._outputs]),
            "service_tier": None,
            "system_fingerprint": self._fingerprint,
            "usage": usage,
            **self._whole_extras(),
            **dict.fromkeys(("kv_transfer_params", "ec_transfer_params", "metrics")),
        }

    @abstractmethod
    def _chunk_choice(self, output: Output) -> Json | None: ...

    @abstractmethod
    def _whole_choice(self, outputs: list[Output]) -> Json: ...

    def _whole_extras(self) -> Json:
        return {}

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self._id,
            "object": kind,
            "created": self._created,
            "model": self._model,
            "choices": choices,
        }

    def _usage(self) -> Json:
        prompts = range(0, len(self.jobs), self.request.n)
        prompt_tokens = sum(len(self.jobs[index].prompt) for index in prompts)
        completion_tokens = sum(map(len, self._outputs))
        cached = sum(self._outputs[index][0].prefill.cached_tokens for index in prompts)
        return {
            "prompt_tokens": prompt_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "completion_tokens": completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached, "created_cache_tokens": None},
        }

    def _ending(self, outputs: list[Output]) -> Json:
        return {
            "finish_reason": outputs[-1].finish_reason,
            "stop_reason": outputs[-1].stop_reason,
            "token_ids": [output.token for output in outputs] if self.request.return_token_ids else None,
        }

    def _prompt_token_ids(self, index: int) -> list[int] | None:
        return self.jobs[index].prompt if self.request.return_token_ids else None

    def _prompt_logprobs(self, index: int) -> list[Json | None] | None:
        rows = self._outputs[index][0].prefill.rows
        return (
            None if rows is None else LogprobWriter(self._tokenizer).prompt(self.jobs[index].prompt[0], rows)
        )


class ChatReply(Reply[ChatRequest]):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def opening_chunks(self) -> list[Json]:
        role = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [
            self._envelope(self.chunk_object, [{"index": index, **role}])
            | {"prompt_token_ids": self._prompt_token_ids(index), "prompt_text": None}
            for index in range(len(self.jobs))
        ]

    @cached_property
    def _parsers(self) -> list[MessageParser]:
        return [self.request.parser(self._faults, self.request.stream) for _ in self.jobs]

    def _chunk_choice(self, output: Output) -> Json | None:
        delta = self._parsers[output.index].push(output.text, finished=bool(output.finish_reason))
        if not (delta or output.finish_reason or self.request.logprobs or self.request.return_token_ids):
            return None
        ending = self._ending([output])
        if not output.finish_reason:
            del ending["stop_reason"]
        return {"index": output.index, "delta": delta, "logprobs": self._logprobs([output]), **ending}

    def _whole_choice(self, outputs: list[Output]) -> Json:
        text = "".join(output.text for output in outputs)
        message: Json = {
            "role": "assistant",
            "content": text,
            **dict.fromkeys(("refusal", "annotations", "audio", "function_call", "reasoning")),
        }
        parsed = self._parsers[outputs[0].index].push(text, finished=True)
        for call in parsed.get("tool_calls", ()):
            del call["index"]
        message["content"] = None if "tool_calls" in parsed and not self.request.forces_call else ""
        message |= parsed
        return {
            "index": outputs[0].index,
            "message": message,
            "logprobs": self._logprobs(outputs),
            **self._ending(outputs),
            "routed_experts": None,
        }

    def _ending(self, outputs: list[Output]) -> Json:
        """Change the finish reason "stop" to "tool_calls" where vLLM does.

        That is never if `tool_choice` names a function, always for an unstreamed "required", and otherwise
        only if a call was parsed.
        """
        ending, choice = super()._ending(outputs), self.request.tool_choice
        if self.request.tools and ending["finish_reason"] == "stop" and choice in ("auto", "required"):
            presumed = choice == "required" and not self.request.stream
            if presumed or self._parsers[outputs[0].index].calls:
                ending["finish_reason"] = "tool_calls"
        return ending

    def _whole_extras(self) -> Json:
        return {
            "prompt_logprobs": self._prompt_logprobs(0),
            "prompt_token_ids": self._prompt_token_ids(0),
            "prompt_text": None,
        }

    def _usage(self) -> Json:
        usage = super()._usage()
        usage["prompt_tokens_details"]["created_cache_tokens"] = self._outputs[0][
            0
        ].prefill.created_cache_tokens
        return usage

    def _logprobs(self, outputs: list[Output]) -> Json | None:
        if not self.request.logprobs:
            return None
        limit = None if self.request.logprob_token_ids else self.request.top_logprobs
        return self._writers[outputs[0].index].chat([output.row for output in outputs if output.row], limit)


class CompletionReply(Reply[CompletionRequest]):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _chunk_choice(self, output: Output) -> Json:
        first = output is self._outputs[output.index][0]
        prompt_token_ids = self._prompt_token_ids(output.index) if first else None
        return self._choice([output], first) | {"prompt_token_ids": prompt_token_ids}

    def _whole_choice(self, outputs: list[Output]) -> Json:
        return self._choice(outputs, first=True) | {
            "prompt_logprobs": self._prompt_logprobs(outputs[0].index),
            "prompt_token_ids": self._prompt_token_ids(outputs[0].index),
            "routed_experts": None,
        }

    def _choice(self, outputs: list[Output], first: bool) -> Json:
        request, index = self.request, outputs[0].index
        shown = [] if request.echo_only else outputs
        text = "".join(output.text for output in shown)
        rows = [output.row for output in shown if output.row]
        first_token = None
        if request.echo and first:
            prompt = self.jobs[index].prompt
            first_token = prompt[0]
            rows = [*(outputs[0].prefill.rows or ()), *rows]
            if not request.return_token_ids:
                text = self._tokenizer.decode(prompt) + text
        logprobs = None
        if request.logprobs is not None:
            limit = None if request.logprob_token_ids else request.logprobs + 1
            logprobs = self._writers[index].completion(rows, limit, first_token)
        return {"index": index, "text": text, "logprobs": logprobs, **self._ending(outputs)}
