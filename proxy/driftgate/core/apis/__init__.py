"""The APIs that driftgate can audit. Each is one subclass of `Api` (base.py), and one entry in `APIS`."""

import re

from driftgate.core.apis.base import Api, Endpoint, Translation
from driftgate.core.apis.chat import Chat, Completions
from driftgate.core.apis.messages import Messages
from driftgate.core.apis.ollama import OllamaChat, OllamaGenerate
from driftgate.core.apis.responses import Responses

__all__ = ["APIS", "API_AT", "GENERATION_PATH", "PATHS", "Api", "Endpoint", "Translation"]

APIS: dict[str, Api] = {
    api.name: api for api in (Chat(), Completions(), Responses(), Messages(), OllamaChat(), OllamaGenerate())
}

PATHS = {name: api.path for name, api in APIS.items()}
API_AT = {path: name for name, api in APIS.items() for path in (api.path, *api.aliases)}
"""The name of the API that is served at a path."""
GENERATION_PATH = re.compile(
    r"(/(completions?(/batch)?|responses|messages|generate(_stream)?|infill|invocations|realtime|chat)"
    r"|:(streamG|g)enerateContent)/*$"
)
"""Matches every route of any engine that makes the model write, whether or not driftgate can audit it."""
