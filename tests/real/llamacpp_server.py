"""Real llama.cpp servers: conda-forge's CPU build, serving the test model at a chosen quantisation."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from tests.real.gguf_model import SMOL, checkpoint, convert
from tests.real.process import CONTEXT_TOKENS, SERVED_NAME, conda_program, installed, run, serve

BUILD = "9222"
SLOTS = 8


@contextlib.contextmanager
def llamacpp(quant: str = "F32", *extra_flags: str, model: str = SMOL) -> Iterator[str]:
    """Yield the URL of a new server.

    `quant` is F32 or a type that llama-quantize knows, such as Q8_0 or Q4_K_M. `extra_flags` come
    after the flags set here, and so override them.
    """
    command = [
        _program("llama-server"),
        *("--model", gguf_file(quant, model), "--alias", SERVED_NAME),
        *("--parallel", str(SLOTS), "--ctx-size", str(SLOTS * CONTEXT_TOKENS)),
        *("--threads", "1", "--no-webui", "--offline"),
        *extra_flags,
    ]
    with serve(f"llamacpp-{quant}", command, timeout=120) as url:
        yield url


def _program(name: str) -> Path:
    return conda_program("llama.cpp", BUILD, name)


def gguf_file(quant: str, model: str) -> Path:
    def build(folder: Path) -> None:
        folder.mkdir()
        if quant == "F32":
            convert(checkpoint(model), folder / "model.gguf")
        else:
            run([_program("llama-quantize"), gguf_file("F32", model), folder / "model.gguf", quant])

    return installed(f"{model.split('/')[1]}-{quant}", build) / "model.gguf"
