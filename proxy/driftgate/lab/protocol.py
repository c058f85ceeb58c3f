"""Request bodies, checked as vLLM checks them and turned into jobs. Unknown fields are ignored."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import Field, StrictInt

from driftgate.lab.bodies import Addressed, ApiError, Body
from driftgate.lab.chat import Conversation, NamedChoice, ResponseFormat, forced_call
from driftgate.lab.checkpoint import Checkpoint, Tokenizer
from driftgate.lab.config import Faults
from driftgate.lab.grammar import Either, Pattern
from driftgate.lab.parsers import MessageParser
from driftgate.lab.sampling import Sampling
from driftgate.lab.sequence import Job

MAX_LOGPROBS = 20
MAX_LOGPROB_TOKEN_IDS = 128
MAX_CHOICES = 1024
MIN_TEMPERATURE = 0.01

Count = Annotated[int, Field(ge=0)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Text = Annotated[str, Field(min_length=1)]


class TokenizeRequest(Conversation):
    prompt: str | None = None
    return_token_strs: bool = False


class DetokenizeRequest(Addressed):
    tokens: list[StrictInt]


class StreamOptions(Body):
    include_usage: bool = False


class StructuredOutputs(Body):
    choice: list[Text] = Field(min_length=1)


class GenerationRequest(Addressed):
    """The fields that chat and completions share."""

    stream: bool = False
    stream_options: StreamOptions | None = None
    n: int = Field(default=1, ge=1)
    max_tokens: Count | None = None
    min_tokens: Count = 0
    ignore_eos: bool = False
    stop: Text | list[Text] = Field(default=[])
    stop_token_ids: list[int] = Field(default=[])
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    temperature: float = Field(default=1.0, ge=0)
    top_k: int = Field(default=0, ge=-1)
    top_p: float = Field(default=1.0, gt=0, le=1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    seed: int = -1
    logit_bias: dict[int, float] = Field(default={})
    allowed_token_ids: list[int] | None = Field(default=None, min_length=1)
    watermarking: bool = True
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: float = Field(default=1.0, gt=0)
    prompt_logprobs: Count | None = None
    logprob_token_ids: list[int] = Field(default=[], max_length=MAX_LOGPROB_TOKEN_IDS)
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    cache_salt: str | None = Field(default=None, min_length=1, max_length=128, pattern=r"^[^@/\\\x00]*$")

    def jobs(self, checkpoint: Checkpoint, faults: Faults) -> list[Job]:
        """One job per choice: `n` of them for each prompt in turn."""
        raise NotImplementedError

    def _jobs(
        self,
        checkpoint: Checkpoint,
        prompts: list[list[int]],
        max_tokens: int | None,
        logprobs: int | None,
        prompt_logprobs: int | None,
    ) -> list[Job]:
        self._check(checkpoint.tokenizer, logprobs)
        if len(prompts) * self.n > MAX_CHOICES:
            raise ApiError(f"A request may ask for at most {MAX_CHOICES} choices.", "n")
        pattern = self._pattern()
        return [
            Job(
                prompt=prompt,
                sampling=self._sampling(choice),
                max_tokens=self._room(len(prompt), max_tokens, checkpoint.shape.context),
                min_tokens=self.min_tokens,
                ignore_eos=self.ignore_eos,
                stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop),
                stop_token_ids=tuple(self.stop_token_ids),
                keep_stop=self.include_stop_str_in_output,
                keep_specials=not self.skip_special_tokens,
                logprobs=logprobs,
                logprob_token_ids=tuple(self.logprob_token_ids),
                prompt_logprobs=prompt_logprobs,
                cache_salt=self.cache_salt,
                pattern=pattern,
            )
            for prompt in prompts
            for choice in range(self.n)
        ]

    def _pattern(self) -> "Pattern | None":
        if self.structured_outputs:
            return Either(tuple(text.encode() for text in self.structured_outputs.choice))
        return self.response_format.pattern() if self.response_format else None

    def _check(self, tokenizer: Tokenizer, logprobs: int | None) -> None:
        if self.stream_options and not self.stream:
            raise ApiError("`stream_options` needs `stream` to be true.", "stream_options")
        if self.stream and self.prompt_logprobs is not None:
            raise ApiError("`prompt_logprobs` cannot be streamed.", "prompt_logprobs")
        if self.temperature == 0 and self.n > 1:
            raise ApiError(f"Greedy sampling gives one choice, but n is {self.n}.")
        for param, count in (("logprobs", logprobs), ("prompt_logprobs", self.prompt_logprobs)):
            if count is not None and count > MAX_LOGPROBS:
                raise ApiError(f"{count} {param} is greater than max allowed: {MAX_LOGPROBS}", param)
        if self.logprob_token_ids and logprobs is None:
            raise ApiError("`logprob_token_ids` needs `logprobs`.", "logprob_token_ids")
        for param in ("logprob_token_ids", "logit_bias", "stop_token_ids"):
            check_vocabulary(getattr(self, param), tokenizer, param)
        check_vocabulary(self.allowed_token_ids or (), tokenizer, "allowed_token_ids")

    def _room(self, prompt_tokens: int, max_tokens: int | None, context: int) -> int:
        """How many tokens may be generated."""
        limit = f"This model's maximum context length is {context} tokens"
        if not prompt_tokens:
            raise ApiError("The prompt is empty.", "prompt")
        if max_tokens is not None and not 1 <= max_tokens <= context:
            raise ApiError(f"max_tokens must be from 1 to {context}, not {max_tokens}.", "max_tokens")
        wanted = max_tokens or max(1, context - prompt_tokens)
        if prompt_tokens + wanted > context:
            raise ApiError(f"{limit}: too few for {prompt_tokens} in and {wanted} out.", "input_tokens")
        if self.min_tokens > wanted:
            raise ApiError(f"min_tokens is {self.min_tokens}, but max_tokens is {wanted}.", "min_tokens")
        return wanted

    def _sampling(self, choice: int) -> Sampling:
        return Sampling(
            temperature=max(self.temperature, MIN_TEMPERATURE) if self.temperature else 0.0,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            seed=None if self.seed == -1 else self.seed + choice,
            logit_bias={token: min(100.0, max(-100.0, bias)) for token, bias in self.logit_bias.items()},
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            allowed_token_ids=tuple(self.allowed_token_ids or ()),
        )


class ChatRequest(GenerationRequest, Conversation):
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Count = 0
    tool_choice: Literal["none", "auto", "required"] | NamedChoice = "auto"

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    def parser(self, faults: Faults, streamed: bool) -> MessageParser:
        return MessageParser(
            [] if self.tool_choice == "none" else self.tools, self.forces_call, streamed, faults
        )

    def jobs(self, checkpoint: Checkpoint, faults: Faults) -> list[Job]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        max_tokens = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        logprobs = self.top_logprobs if self.logprobs else None
        prompt = self.render(checkpoint.tokenizer, faults.flatten_schemas)
        if faults.double_bos:
            first = [token for token in prompt if token in checkpoint.tokenizer.specials][:1]
            prompt = first + prompt
        return self._jobs(checkpoint, [prompt], max_tokens, logprobs, self.prompt_logprobs)

    def _pattern(self) -> "Pattern | None":
        return forced_call(self.tools, self.tool_choice) if self.forces_call else super()._pattern()


class CompletionRequest(GenerationRequest):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    max_tokens: Count | None = 16
    echo: bool = False
    logprobs: Count | None = None

    @property
    def echo_only(self) -> bool:
        """Whether only the prompt is wanted. One token is still generated and counted, but not returned."""
        return self.echo and self.max_tokens == 0

    def jobs(self, checkpoint: Checkpoint, faults: Faults) -> list[Job]:
        if self.echo_only and self.logprob_token_ids:
            raise ApiError("`logprob_token_ids` needs a generated token.", "logprob_token_ids")
        tokenizer = checkpoint.tokenizer
        batched = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        given: Any = self.prompt if batched else [self.prompt]
        prompts = [tokenizer.encode(prompt) if isinstance(prompt, str) else prompt for prompt in given]
        for prompt in prompts:
            check_vocabulary(prompt, tokenizer)
        scored = self.logprobs if self.echo and self.prompt_logprobs is None else self.prompt_logprobs
        return self._jobs(
            checkpoint, prompts, 1 if self.echo_only else self.max_tokens, self.logprobs, scored
        )


def check_vocabulary(tokens: Iterable[int], tokenizer: Tokenizer, param: str | None = None) -> None:
    for token in tokens:
        if not 0 <= token < len(tokenizer.pieces):
            raise ApiError(f"Token id {token} is out of vocabulary", param)
