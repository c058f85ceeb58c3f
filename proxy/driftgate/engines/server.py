"""Finds out which engine and build answers at a URL, and notices when that changes."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from pkgutil import resolve_name
from typing import Literal

import structlog

from driftgate.core.evidence import AuditError, Reason
from driftgate.core.wire.jsontext import Json
from driftgate.engines.base import Engine
from driftgate.engines.connection import Connection
from driftgate.engines.dialect import Dialect
from driftgate.engines.identity import UNKNOWN, Identity
from driftgate.engines.plain import OLLAMA, Plain
from driftgate.engines.vllm.engine import Vllm

_CLASSES = (
    "vllm.engine.Vllm",
    "llamacpp.engine.LlamaCpp",
    "sglang.Sglang",
    "sparkinfer.Sparkinfer",
    "flare.Flare",
    "ollama.Ollama",
    "plain.Plain",
)
"""The first engine that recognises a server gets it. `Plain` recognises any, so it stays last."""

ENGINES: dict[str, type[Engine]] = {
    engine.name: engine for engine in (resolve_name(f"{__package__}.{name}") for name in _CLASSES)
}

FIRST_TRY_SECONDS = 2
"""The timeout of the first try to identify a server. It is short, because readiness waits for it."""
LATER_TRY_SECONDS = 15
UNKNOWN_POLL_SECONDS = 1
KNOWN_POLL_SECONDS = 5

log = structlog.get_logger()


class Server:
    def __init__(
        self,
        connection: Connection,
        engine: str = "auto",
        logprobs: Literal["raw", "processed"] | None = None,
    ) -> None:
        """`engine` and `logprobs` are what the operator says the server is and reports."""
        self.connection = connection
        self.engine: Engine | None = None
        """The last engine that answered here. It stays while the server is down."""
        self.problem: AuditError | None = None
        """Why the last try to identify the server failed."""
        self.on_change: Callable[[], None] = lambda: None
        self.on_detail: Callable[[], None] = lambda: None
        """Called in place of `on_change` when `identity.detail` first becomes known for the same build."""
        self._engine_name = engine
        self._logprobs = logprobs

    @property
    def trouble(self) -> str | None:
        """Why the server is down or unidentified, or None if it is up."""
        return self.problem.detail if self.problem else None if self.engine else "it has not answered"

    async def require(self) -> Engine:
        if self.engine is None:
            await self.identify()
        if self.engine is None:
            assert self.problem is not None
            raise AuditError(self.problem.reason, self.problem.detail)
        return self.engine

    async def identify(self, seconds: float = LATER_TRY_SECONDS) -> None:
        role = self.connection.role
        try:
            async with asyncio.timeout(seconds):
                identity = await self._ask()
        except TimeoutError:
            self._failed(
                AuditError(Reason.of_call(role, "timeout"), f"the {role} did not say what it is in time")
            )
        except AuditError as error:
            self._failed(error)
        else:
            self.problem = None
            if self.engine is None or _is_another(self.engine.identity, identity):
                kind = _class_of(identity)
                usual = kind.dialect_class.quirks.logprobs
                stated = self._logprobs and replace(usual, mode=self._logprobs, assumed=False)
                self.engine = kind(self.connection, identity, stated)
                self.engine.on_detail = self._announce
                self._announce(another_build=True)

    async def watch(self) -> None:
        """Notice when the server comes up, or is replaced by another build."""
        while True:
            await asyncio.sleep(UNKNOWN_POLL_SECONDS if self.problem else KNOWN_POLL_SECONDS)
            await self.identify()

    async def close(self) -> None:
        self.connection.close()

    async def _ask(self) -> Identity:
        listing = await self.connection.call_if_offered("/v1/models")
        with self.connection.reading("/v1/models"):
            models = list(listing.get("data") or ())
            name = self._engine_name if self._engine_name != "auto" else await self._recognise(models)
            identity = await ENGINES[name].identify(self.connection, models)
            kind = _class_of(identity)
            return identity if kind.name == name else await kind.identify(self.connection, models)

    async def _recognise(self, models: list[Json]) -> str:
        if models:
            return next(name for name, engine in ENGINES.items() if engine.recognises(models[0]))
        # vLLM guards only /v1 with its key, and nothing else answers /version with just that field.
        if (await self.connection.call_if_offered("/version")).keys() == {"version"}:
            return Vllm.name
        role = self.connection.role
        raise AuditError(
            Reason.of_call(role, "unknown"),
            f"the {role} is not recognised from /v1/models. Give --{role}-key if it needs one, "
            f"or --{role}-engine {'|'.join(ENGINES)}.",
        )

    def _announce(self, another_build: bool) -> None:
        assert self.engine is not None
        log.info("identified", role=self.connection.role, identity=self.engine.identity.in_full)
        (self.on_change if another_build else self.on_detail)()

    def _failed(self, problem: AuditError) -> None:
        if self.problem is None or self.problem.reason != problem.reason:
            log.warning("not identified", role=self.connection.role, detail=problem.detail)
        self.problem = problem


def _is_another(before: Identity, now: Identity) -> bool:
    """Whether the build changed. A version route that fails for a moment does not count as a change."""
    if now == before:
        return now.detail not in ("", before.detail)
    return not (now.version == UNKNOWN != before.version and now.models == before.models)


def _class_of(identity: Identity) -> type[Engine]:
    """The engine class for an identity. Ollama's identity is that of a plain server with Ollama as `maker`.

    That is how it is first found, since `/v1/models` does not show that a server is Ollama.
    """
    return ENGINES[OLLAMA if identity.engine == Plain.name and identity.maker == OLLAMA else identity.engine]


def dialect_of(identity: Identity) -> Dialect:
    return _class_of(identity).dialect_class(identity)
