"""The sparkinfer engine. `docs/reference/engines.md` gives the evidence for the behaviour assumed here."""

from driftgate.core.apis.request import GenerationRequest
from driftgate.core.evidence import EvidenceLevel, Row
from driftgate.core.wire.jsontext import Json
from driftgate.engines.capabilities import NOT_ALIGNED, RequestScorer, Scoring
from driftgate.engines.connection import Connection
from driftgate.engines.dialect import OBSERVED_TOP_K, Observation, Quirks
from driftgate.engines.identity import UNKNOWN, Identity
from driftgate.engines.logprob_kind import LogprobKind
from driftgate.engines.plain import MAX_TOP_K, Plain, PlainDialect
from driftgate.engines.rows import make_row

_ROUNDING_NATS = 0.01


class SparkinferDialect(PlainDialect):
    quirks = Quirks(logprobs=LogprobKind("raw", always_after_penalties=True))

    def served_model(self, requested: str | None) -> str | None:
        return super().served_model(None)

    def reports_on(self, request: GenerationRequest, level: EvidenceLevel = "logprobs") -> bool:
        unconstrained = not (request.tools or request.sets("response_format"))
        return level == "logprobs" and request.api == request.endpoint and unconstrained

    def observe(self, request: GenerationRequest, logprobs: bool = True) -> Observation:
        if request.has_logprob_settings:
            return Observation({})

        def hide(chunk: Json) -> bool:
            # Entries left over when the text has ended come in a chunk of their own.
            leftovers = any(
                choice.get("logprobs") and choice.get("delta") in ({"content": ""}, {"text": ""})
                for choice in chunk["choices"]
            )
            for choice in chunk["choices"]:
                choice["logprobs"] = None
            return not leftovers

        return Observation(request.asking_for_logprobs(OBSERVED_TOP_K), hide)


class Sparkinfer(Plain, RequestScorer):
    name = "sparkinfer"
    dialect_class = SparkinferDialect

    @classmethod
    def recognises(cls, model: Json) -> bool:
        """One form of its `/v1/models` entry has no `owned_by`."""
        return model.get("owned_by") == cls.name or ("schema_version" in model and "is_ready" in model)

    @classmethod
    async def identify(cls, connection: Connection, models: list[Json]) -> Identity:
        """sparkinfer reports no version: its `/api/version` only imitates Ollama's."""
        names = tuple(str(model["id"]) for model in models)
        context = (await connection.call_if_offered("/v1/info")).get("max_context")
        return Identity(cls.name, " ".join([UNKNOWN, *names]), names, int(context) if context else None)

    async def score_request(self, request: GenerationRequest, reply: list[int], top_k: int) -> Scoring:
        depth = min(top_k, MAX_TOP_K)
        body = request.body | {"completion_token_ids": reply, "top_logprobs": depth}
        answer = await self.connection.call("/v1/score", body, len(reply) * (depth + 1))
        with self.connection.reading("a scoring call"):
            prompt_count = int(answer["usage"]["prompt_tokens"])
            if answer["token_ids"] != reply:
                return Scoring([], NOT_ALIGNED, prompt_count)
            rows, fault = [], None
            for token, scalar, listed in zip(reply, answer["logprobs"], answer["top_logprobs"], strict=True):
                row = make_row(((each["token_id"], each["logprob"]) for each in listed), token)
                if not _fits(scalar, token, row):
                    fault = "its scoring gives a token one logprob, and its own top list another"
                rows.append(make_row([(token, scalar)], token) | row)
            return Scoring(rows, fault, prompt_count)


def _fits(scalar: float | None, token: int, top: Row) -> bool:
    if scalar is None or not top:
        return False
    return (abs(scalar - top[token]) if token in top else scalar - min(top.values())) <= _ROUNDING_NATS
