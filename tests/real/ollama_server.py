"""A real Ollama: conda-forge's CPU build, with the test model imported from its GGUF files."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tests.real.gguf_model import SMOL
from tests.real.llamacpp_server import gguf_file
from tests.real.process import CONTEXT_TOKENS, SERVED_NAME, conda_program, run, serve

VERSION = "0.24.0"

OWN_TEMPLATE = '''TEMPLATE """{{- if not .System }}<|im_start|>system
You are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>
{{ end }}{{- range .Messages }}<|im_start|>{{ .Role }}
{{ .Content }}<|im_end|>
{{ end }}<|im_start|>assistant
"""'''
"""Ollama does not run a model's Jinja template. This makes the same prompts as the test model's."""


@contextlib.contextmanager
def ollama(quant: str = "F32", *modelfile: str) -> Iterator[str]:
    """Yield the URL of a new server. `modelfile` has further lines of the model's Modelfile."""
    program = conda_program("ollama", VERSION, "ollama")
    with tempfile.TemporaryDirectory() as home:
        env = os.environ | {"HOME": home, "OLLAMA_NO_CLOUD": "1", "OLLAMA_KEEP_ALIVE": "-1"}
        lines = (
            f"FROM {gguf_file(quant, SMOL)}",
            f"PARAMETER num_ctx {CONTEXT_TOKENS}",
            "PARAMETER num_thread 1",
        )
        (recipe := Path(home, "Modelfile")).write_text("\n".join([*lines, *modelfile]))

        def create(url: str) -> None:
            run([program, "create", SERVED_NAME, "--file", recipe], env | {"OLLAMA_HOST": url})

        options = {"warm_up": create, "address_variable": "OLLAMA_HOST", "health": "/api/version"}
        with serve("ollama", [program, "serve"], timeout=60, env=env, **options) as url:
            yield url
