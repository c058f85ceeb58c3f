from functools import partial

import pytest

from tests.doubles import flare, ollama, plain, sglang, sparkinfer
from tests.support.servers import Backend

DOUBLES = {
    "sglang": sglang.create_app,
    "sglang-original": partial(sglang.create_app, original_logprobs=True, parser=True),
    "sparkinfer": sparkinfer.create_app,
    "flare": flare.create_app,
    "flare-old": partial(flare.create_app, old_package=True, prompt_logprobs=False),
    "ollama": plain.create_app,
    "ollama-own": ollama.create_app,
    "tensorrt": partial(plain.create_app, flavour="tensorrt"),
}


@pytest.fixture
def start_engine(start_lab, listen):
    """A lab, which speaks vLLM's dialect, or a double in front of one. Other keywords are the lab's."""

    async def start(engine, double=None, **options):
        lab = await start_lab(**options)
        if engine == "vllm":
            return lab
        app = DOUBLES[engine](lab.url, **double or {})
        backend = Backend(engine=app)
        app.middlewares.append(backend.middleware)
        backend.url = await listen(app)
        return backend

    return start
