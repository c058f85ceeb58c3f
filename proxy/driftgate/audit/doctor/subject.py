"""A server under trial, with the model to ask for and the simple requests that several trials share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from driftgate.audit.calls.session import model_there
from driftgate.audit.doctor.result import Result, Status
from driftgate.core.apis import PATHS, Endpoint
from driftgate.core.apis.request import GenerationRequest
from driftgate.core.evidence import Served, Unauditable
from driftgate.core.wire.jsontext import Json
from driftgate.engines import Engine, RequestScorer, Scorer
from driftgate.engines.entries import entries_in
from driftgate.engines.logprob_kind import QUESTION
from driftgate.engines.rows import MAX_ALTERNATIVES, SENTINEL, is_nan

REPLY_TOKENS = 12


@dataclass(slots=True)
class Subject:
    engine: Engine
    model: str | None
    top_k: int
    """How many alternatives audits ask for. It is lowered if the server turns out to give fewer."""
    endpoint: Endpoint = "chat"
    _reply: Served | None = field(default=None, init=False)

    @property
    def role(self) -> str:
        return self.engine.connection.role

    @property
    def is_reference(self) -> bool:
        return self.role == "reference"

    @property
    def serious(self) -> Status:
        """The status of a serious fault. It rules a reference out, but a faulty candidate can be audited."""
        return "unfit" if self.is_reference else "gap"

    def found(
        self, trial: str, status: Status, detail: str, fix: str | None = None, **measured: Any
    ) -> Result:
        return Result(trial, self.role, status, detail, fix, measured)

    def request(self, length: int = 1, text: str = QUESTION) -> GenerationRequest:
        """A greedy request, of standard fields only."""
        chat = self.endpoint == "chat"
        prompt: Json = {"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text}
        settings = {"model": self.model, "max_tokens": length, "temperature": 0, "seed": 1}
        return GenerationRequest(self.endpoint, prompt | settings)

    async def can_score(self) -> bool:
        """Whether the server gives a whole reply's logprobs in one call."""
        engine = self.engine
        return isinstance(engine, RequestScorer) or (
            isinstance(engine, Scorer) and await engine.offers_scoring()
        )

    async def post(self, body: Json) -> Json:
        path = PATHS["chat" if "messages" in body else "completions"]
        return await self.engine.connection.call(path, body, body["max_tokens"] * MAX_ALTERNATIVES)

    async def generate(self) -> Served:
        """The greedy reply to the standard question, bypassing the cache if the engine allows that."""
        request = self.request(REPLY_TOKENS)
        return (await self.engine.ask(request, self.engine.for_recording(request, self.top_k))).choices[0]

    async def reply(self) -> Served:
        """Like `generate`, but the first reply is kept and reused."""
        self._reply = self._reply or await self.generate()
        return self._reply


def alternatives(answer: Json) -> list[list[Json]]:
    """At each position of an unstreamed answer, the entries that hold a real logprob."""
    return [
        [
            each
            for each in entry.get("top_logprobs") or ()
            if not is_nan(each["logprob"]) and each["logprob"] > SENTINEL
        ]
        for entry in entries_in(answer["choices"][0])
    ]


def choose_models(
    candidate: Engine, reference: Engine, wanted: str | None, model_map: Mapping[str, str]
) -> tuple[str | None, str | None]:
    """The model's name on each server, chosen as in audits.

    Raises `Unauditable` if the reference lacks it.
    """
    listed = candidate.identity.models
    *earlier, last = map(candidate.dialect.served_model, [wanted] if wanted or not listed else listed)
    for model in earlier:
        try:
            return model, model_there(model, listed, reference.identity.models, model_map)
        except Unauditable:
            continue
    return last, model_there(last, listed, reference.identity.models, model_map)
