"""An audit's calls to the reference server: under the right model name, throttled, and counted."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass

from driftgate.audit.throttle import CallMeter, Throttle
from driftgate.audit.trust import ScoringTrust
from driftgate.core.apis.request import GenerationRequest
from driftgate.core.evidence import Cost, Reason, Row, Served, Unauditable
from driftgate.engines import Engine, ModelTokenizer, Prober, RequestScorer, Scorer, Scoring, Server
from driftgate.engines.plain import spellings
from driftgate.settings import Settings


class ReferenceServer:
    """What all audits share of the reference: its throttle, and whether its scoring is trusted."""

    def __init__(self, server: Server, settings: Settings, serves_users: bool) -> None:
        self.server = server
        self.settings = settings
        self.throttle = Throttle(settings.reference_tokens_per_second)
        self.trust = ScoringTrust()
        self.separate = not serves_users
        """False if the reference is the candidate itself."""
        # On vLLM, logprob_token_ids wipes the logprobs of every other request in its batch.
        self.exclusive = settings.probe == "token-ids" and not serves_users

    async def session(self, served_models: tuple[str, ...], model: str | None, cost: Cost) -> "Session":
        """`model` is one of the candidate's `served_models`. The calls are counted in `cost`."""
        engine = await self.server.require()
        meter = CallMeter(self.throttle, cost)
        engine.connection.meter_with(meter.before_call)
        scorer = engine if isinstance(engine, Scorer) and await engine.offers_scoring() else None
        listed, role = engine.identity.models, engine.connection.role
        model = model_there(model, served_models, listed, self.settings.model_map, role)
        return Session(self, engine, model, engine.tokenizer(model), scorer, cost, meter)


def model_there(
    model: str | None,
    served: tuple[str, ...],
    listed: tuple[str, ...],
    mapped: Mapping[str, str],
    role: str = "reference",
) -> str | None:
    """The reference's name for a model of the candidate. `served` and `listed` are their lists of models.

    Scoring an adapter's reply on the base model would convict it, so two different names are taken for the
    same model only if each server has just one.
    """
    names = spellings(model) if model else ()
    if there := next((mapped[name] for name in names if name in mapped), None):
        return there
    if there := next((name for name in names if name in listed), None):
        return there
    if not listed:
        return model
    if len(listed) == 1 and served == (model,):
        return listed[0]
    raise Unauditable(Reason.MODEL_UNMAPPED, f"the {role} does not list the model. Use --model-map.")


@dataclass(frozen=True, slots=True)
class Session:
    """One audit's use of the reference."""

    server: ReferenceServer
    engine: Engine
    model: str | None
    tokenizer: ModelTokenizer | None
    scorer: Scorer | None
    cost: Cost
    meter: CallMeter

    @property
    def max_tokens(self) -> int:
        limit, context = self.server.settings.reference_max_tokens, self.engine.identity.context
        return min(limit, context - 1) if context else limit

    @property
    def text_tokenizer(self) -> ModelTokenizer:
        """The tokeniser, for an audit from text alone, which is impossible without one."""
        if not (self.tokenizer and isinstance(self.engine, Prober)):
            raise Unauditable(Reason.NO_CHECK_APPLIED, "from text alone, the reference needs a tokeniser")
        return self.tokenizer

    def fit(self, served: Served) -> Served:
        """As much of the choice as the reference may be asked to score."""
        limit = self.max_tokens
        if served.prompt_tokens >= limit:
            raise Unauditable(
                Reason.TOO_LONG, f"the prompt has {served.prompt_tokens} tokens; the cap is {limit}"
            )
        return served.first(limit - served.prompt_tokens)

    async def score(self, served: Served) -> Scoring:
        assert self.scorer is not None
        await self.spend(served.prompt_tokens + len(served.token_ids))
        self.cost.scoring_calls += 1
        top_k = self.server.settings.reference_top_k
        return await self.scorer.score(self.model, served.prompt_ids, served.token_ids, top_k)

    async def score_request(self, request: GenerationRequest, served: Served) -> Scoring:
        assert isinstance(self.engine, RequestScorer)
        await self.spend(served.prompt_tokens + len(served.token_ids))
        self.cost.scoring_calls += 1
        return await self.engine.score_request(
            request, served.token_ids, self.server.settings.reference_top_k
        )

    async def regenerate(self, request: GenerationRequest, prompt_tokens: int, length: int) -> Served:
        """The start of the reference's own greedy reply."""
        greedy = GenerationRequest(request.endpoint, request.body | {"temperature": 0, "max_tokens": length})
        if not self.engine.dialect.reports_on(greedy):
            raise Unauditable(Reason.NO_CHECK_APPLIED, "the reference gives no logprobs for such a request")
        await self.spend(prompt_tokens + length)
        self.cost.probes += 1
        body = self.engine.for_recording(greedy, self.server.settings.reference_top_k)
        with self.engine.connection.reading("a request"):
            return (await self.engine.ask(greedy, body)).choices[0]

    async def probe(
        self, served: Served, positions: Iterable[int], screen: Mapping[int, Row]
    ) -> dict[int, Row]:
        """The reference's rows at `positions`, by generation, covering both sides' alternatives."""
        assert isinstance(self.engine, Prober)
        rows: dict[int, Row] = {}
        reused = 0
        top_k = self.server.settings.reference_top_k
        async with self.engine.probing(self.model, top_k, self.server.exclusive) as probe:
            for at in sorted(set(positions)):
                prefix = served.prompt_ids + served.token_ids[:at]
                await self.spend(len(prefix) - reused)
                reused = len(prefix)
                self.cost.probes += 1
                rows[at] = await probe(prefix, served.token_ids[at], [*screen.get(at, ()), *served.rows[at]])
        return rows

    @asynccontextmanager
    async def continuing(self) -> AsyncIterator[Callable[[list[int]], Awaitable[Row]]]:
        """Gives a function from a growing prefix to the reference's logprobs for the next token."""
        assert isinstance(self.engine, Prober)
        reused, top_k = 0, self.server.settings.reference_top_k
        async with self.engine.probing(self.model, top_k, self.server.exclusive) as probe:

            async def next_row(prefix: list[int]) -> Row:
                nonlocal reused
                await self.spend(len(prefix) - reused)
                reused = len(prefix)
                self.cost.probes += 1
                return await probe(prefix, None, [])

            yield next_row

    async def spend(self, tokens: int) -> None:
        """Wait for the throttle, and count the tokens of the next call that runs the reference's model."""
        await self.meter.reserve(tokens)
