"""Talking to inference servers. Each kind of engine has one module or folder, which defines two classes:

- a `Dialect` (dialect.py), which edits a request so that the engine reports its tokens. It does no I/O.
- an `Engine` (base.py), which identifies a server, reads its replies, and makes driftgate's own calls. It
  inherits from each class in capabilities.py that the engine supports.

`Server` (server.py) stands for a URL, and finds out which `Engine` answers there. Its table, `_CLASSES`, has
one line for each engine. sparkinfer.py is the shortest example.
"""

from driftgate.engines.base import Engine
from driftgate.engines.capabilities import (
    ImageReader,
    Parser,
    Prober,
    ReplyScorer,
    RequestScorer,
    SaltedCache,
    Scorer,
    Scoring,
    Tokenizer,
)
from driftgate.engines.dialect import OBSERVED_TOP_K, Dialect, Observation
from driftgate.engines.identity import Identity
from driftgate.engines.server import ENGINES, Server, dialect_of
from driftgate.engines.tokenizer import ModelTokenizer

__all__ = [
    "ENGINES",
    "OBSERVED_TOP_K",
    "Dialect",
    "Engine",
    "Identity",
    "ImageReader",
    "ModelTokenizer",
    "Observation",
    "Parser",
    "Prober",
    "ReplyScorer",
    "RequestScorer",
    "SaltedCache",
    "Scorer",
    "Scoring",
    "Server",
    "Tokenizer",
    "dialect_of",
]
