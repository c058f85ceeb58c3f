"""The sampler settings that a vLLM server uses where a request states none. They hold for all its models."""

from functools import partial

import msgspec

from driftgate.core.apis.asked import NEUTRAL_SAMPLER
from driftgate.core.wire.jsontext import Json
from driftgate.engines.base import fresh_salt
from driftgate.engines.connection import CallRefused, Connection
from driftgate.engines.learned import Learned
from driftgate.engines.vllm.default_trial import PROMPT, neutral_settings
from driftgate.engines.vllm.watermark import watermarks

RENDER = "/v1/completions/render"

_NOT_OFFERED = (400, 401, 403, 404, 405, 501)


class Defaults:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._stated = Learned[dict[str, float] | None]()
        self._neutral = Learned[dict[str, float]]()
        self._watermarks = Learned[bool]()

    async def stated(self, model: str | None) -> dict[str, float] | None:
        """Every default, as the server reports them. None unless it runs with `--enable-scale-out`."""
        return await self._stated.get(partial(self._ask, model))

    async def known(self, model: str | None) -> dict[str, float]:
        """The defaults that the server reports, or else the settings that a trial shows to be off."""
        trial = partial(neutral_settings, partial(self._generate, model))
        return await self.stated(model) or await self._neutral.get(trial)

    async def watermarks(self, model: str | None) -> bool:
        return await self._watermarks.get(partial(watermarks, partial(self._generate, model)))

    async def _ask(self, model: str | None) -> dict[str, float] | None:
        try:
            settings = await self._render(model, {})
        except CallRefused as refusal:
            if refusal.status in _NOT_OFFERED:
                return None
            raise
        if settings["temperature"] == 0:  # a greedy request has its top-k, top-p and min-p cleared
            return await self._render(model, {"temperature": 1}) | {"temperature": 0}
        return settings

    async def _render(self, model: str | None, fields: Json) -> dict[str, float]:
        body = {"model": model, "prompt": "a", "max_tokens": 1} | fields
        answer = await self._connection.call_unparsed(RENDER, body, 0)
        with self._connection.reading(RENDER):
            # The answer omits the settings that are off.
            told = NEUTRAL_SAMPLER | msgspec.json.decode(answer)[0]["sampling_params"]
            return {name: type(neutral)(told[name]) for name, neutral in NEUTRAL_SAMPLER.items()}

    async def _generate(self, model: str | None, settings: Json) -> str:
        body = {"model": model, "prompt": PROMPT, "max_tokens": 32, "ignore_eos": True, "seed": 1}
        answer = await self._connection.call(
            "/v1/completions", body | {"cache_salt": fresh_salt()} | settings
        )
        with self._connection.reading("a request for a sample"):
            return str(answer["choices"][0]["text"])
