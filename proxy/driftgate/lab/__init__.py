"""A small real inference engine that speaks vLLM's dialect, with faults that can be switched on.

It imports nothing from the rest of driftgate, so it cannot share their bugs. A request goes down
this list, and its tokens come back up:

server, replies             HTTP, and the shapes of replies
protocol, chat, bodies      the reading of requests
schema, hermes, grammar     JSON schemas and tool calls as patterns; a pattern as a token mask
engine                      the queue, and the thread that computes
runner, sequence            one step of a batch; one choice of one request
sampling, scoring, text     logits to a token; logits to logprob rows; tokens to text
llama, cache, numerics      the forward pass, its KV and prefix caches, and rounding
tiny, smollm2, adapter      the models, each a `Checkpoint`
"""

from driftgate.lab.config import Faults, LabConfig, LabError
from driftgate.lab.server import ENGINE, create_app
from driftgate.lab.smollm2 import download

__all__ = ["ENGINE", "Faults", "LabConfig", "LabError", "create_app", "download"]
