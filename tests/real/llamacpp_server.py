"""Real llama.cpp servers: conda-forge's CPU build, serving the test model at a chosen quantisation."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from tests.real.gguf_model import SMOL, checkpoint, convert
from tests.real.process import CONTEXT_TOKENS, SERVED_NAME, EngineError, installed, run, serve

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
        *("--model", _model(quant, model), "--alias", SERVED_NAME),
        *("--parallel", str(SLOTS), "--ctx-size", str(SLOTS * CONTEXT_TOKENS)),
        *("--threads", "1", "--no-webui", "--offline"),
        *extra_flags,
    ]
    with serve(f"llamacpp-{quant}", command, timeout=120) as url:
        yield url


def _program(name: str) -> Path:
    return installed(f"llama.cpp-{BUILD}", _install) / "bin" / name


def _install(prefix: Path) -> None:
    conda = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")
    if conda is None:
        raise EngineError("llama.cpp is installed from conda-forge: put micromamba, mamba or conda on PATH.")
    channel = ["--override-channels", "--channel", "conda-forge"]
    run([conda, "create", "--yes", "--prefix", prefix, *channel, f"llama.cpp={BUILD}=cpu*"])


def _model(quant: str, model: str) -> Path:
    def build(folder: Path) -> None:
        folder.mkdir()
        if quant == "F32":
            convert(checkpoint(model), folder / "model.gguf")
        else:
            run([_program("llama-quantize"), _model("F32", model), folder / "model.gguf", quant])

    return installed(f"{model.split('/')[1]}-{quant}", build) / "model.gguf"
