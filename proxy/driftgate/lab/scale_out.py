"""vLLM's render and derender routes, which run the template and the parsers without the model."""

from pydantic import StrictInt

from driftgate.lab.bodies import Addressed, Body
from driftgate.lab.checkpoint import Checkpoint
from driftgate.lab.config import Faults
from driftgate.lab.logprobs import Json
from driftgate.lab.protocol import ChatRequest, check_vocabulary


class GeneratedChoice(Body):
    index: int = 0
    token_ids: list[StrictInt]
    finish_reason: str = "stop"


class Generated(Body):
    choices: list[GeneratedChoice]


class DerenderRequest(Addressed):
    generate_response: Generated
    chat_request: ChatRequest


def rendered(request: ChatRequest, checkpoint: Checkpoint, faults: Faults) -> Json:
    """The render route's reply. Its `sampling_params` give only `max_tokens` and whether a grammar is on."""
    job = request.jobs(checkpoint, faults)[0]
    grammar = {} if job.pattern is None else {"structured_outputs": {"structural_tag": "{}"}}
    return {"token_ids": job.prompt, "sampling_params": {"max_tokens": job.max_tokens, **grammar}}


def derendered(request: DerenderRequest, checkpoint: Checkpoint, faults: Faults) -> Json:
    """As in vLLM, special tokens stay in the text, and the finish reason is the one that was given."""
    choices = []
    for choice in request.generate_response.choices:
        check_vocabulary(choice.token_ids, checkpoint.tokenizer, "token_ids")
        parser = request.chat_request.parser(faults, streamed=False)
        message = {"role": "assistant"} | parser.push(
            checkpoint.tokenizer.decode(choice.token_ids), finished=True
        )
        choices.append({"index": choice.index, "message": message, "finish_reason": choice.finish_reason})
    return {"object": "chat.completion", "choices": choices}
