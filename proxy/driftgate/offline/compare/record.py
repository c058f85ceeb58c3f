"""Recording one server's replies to the requests of some logs."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from driftgate.core.apis import PATHS
from driftgate.core.apis.request import GenerationRequest
from driftgate.core.config import ConfigError
from driftgate.core.evidence import AuditError, Progress, Reason, Row, Served, Unauditable
from driftgate.core.wire.jsontext import without
from driftgate.core.wire.reply import delivered, parts_by_choice
from driftgate.engines import Engine, Prober, Tokenizer
from driftgate.engines.base import fresh_salt
from driftgate.engines.connection import CallRefused, InvalidCall
from driftgate.engines.rows import NotLogprobs
from driftgate.engines.spelling import with_real_ids
from driftgate.engines.tasks import cancel_all
from driftgate.offline.logs import Inputs
from driftgate.runs.recordings import Item, Origin, RecordingWriter, inconsistency, request_key
from driftgate.runs.recordings.model import Position
from driftgate.settings import RecordSettings

FEWER_ROWS = (20, 5)
"""Tried in turn if the server refuses `--top-k`."""

_SAMPLING = ("n", "best_of", "seed", "top_p", "top_k", "min_p")
_REPORTING = ("logprobs", "top_logprobs", "n_probs", "prompt_logprobs", "logprob_token_ids")
_UNUSED = ("stream", "stream_options", "cache_salt", *_SAMPLING, *_REPORTING)


@dataclass(slots=True)
class Recorded:
    identity: str
    top_k: int
    items: int = 0
    repeats: int = 0
    failed: int = 0
    left_out: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)
    digest: str = ""


async def record(
    settings: RecordSettings, inputs: Inputs, output: Path, report: Callable[[Progress], None]
) -> Recorded:
    server = settings.connect("server", settings.timeout)
    try:
        engine = await server.require()
        if not isinstance(engine, Tokenizer):
            raise ConfigError(
                f"a recording holds token ids, and the {engine.name} dialect has no tokeniser. "
                "Use replay, with both servers running."
            )
        recorder = _Recorder(engine, settings, await _depth(engine, settings))
        with RecordingWriter(output, recorder.origin, recorder.result.top_k) as writer:
            await recorder.run(inputs, writer, report)
            await server.identify()
            if server.engine is not engine or len(recorder.fingerprints) > 1:
                raise ConfigError("another build answered while recording, so nothing was written")
            result = recorder.result
            if not result.items:
                raise ConfigError(f"no request could be recorded. {' '.join(result.examples.values())}")
            result.digest = writer.finish(result.left_out, result.failed)
            return result
    except AuditError as error:
        raise ConfigError(error.detail) from error
    except OSError as error:
        raise ConfigError(f"{output}: cannot be written: {error.strerror}") from error
    finally:
        await server.close()


async def _depth(engine: Engine, settings: RecordSettings) -> int:
    """The most alternatives, up to `--top-k`, that the server gives."""
    trial = GenerationRequest(
        "completions", {"model": engine.dialect.served_model(settings.model), "prompt": "a", "max_tokens": 1}
    )
    *deeper, least = [settings.top_k, *(depth for depth in FEWER_ROWS if depth < settings.top_k)]
    for depth in deeper:
        with suppress(InvalidCall):
            await engine.connection.call(PATHS["completions"], engine.for_recording(trial, depth))
            return depth
    return least


class _Recorder:
    def __init__(self, engine: Engine, settings: RecordSettings, top_k: int) -> None:
        identity = engine.identity
        self.origin = Origin(
            identity=str(identity),
            version=identity.version,
            models=identity.models,
            run=settings.run,
            stands_in_for=settings.stands_in_for,
        )
        self.result = Recorded(str(identity), top_k)
        self.fingerprints: set[str] = set()
        self._engine = engine
        self._settings = settings

    async def run(self, inputs: Inputs, writer: RecordingWriter, report: Callable[[Progress], None]) -> None:
        """Items are written in the logs' order, however many are in flight."""
        pending: deque[tuple[asyncio.Task[Item | None], float | None]] = deque()

        async def write_oldest() -> None:
            task, share = pending.popleft()
            if item := await task:
                writer.write(item)
                self.result.items += 1
            report(Progress(share, {"recorded": self.result.items, "left out": self.result.left_out.total()}))

        try:
            for source, key, request, share in self._requests(inputs):
                pending.append((asyncio.create_task(self._try(source, key, request)), share))
                if len(pending) >= self._settings.concurrency:
                    await write_oldest()
            while pending:
                await write_oldest()
        finally:
            await cancel_all(*(task for task, _ in pending))

    def _requests(self, inputs: Inputs) -> Iterator[tuple[str, str, GenerationRequest, float | None]]:
        """Each distinct prompt once, greedy and unstreamed, so that two servers' replies can be compared."""
        seen: set[str] = set()
        for entry in inputs:
            try:
                logged = GenerationRequest.of(entry.request.endpoint, entry.request.body)
            except Unauditable as why:
                self._leave_out(entry.source, why)
                continue
            body = without(logged.body, _UNUSED) | {"temperature": 0}
            if not any(body.get(name) for name in ("max_tokens", "max_completion_tokens")):
                body["max_tokens"] = self._settings.max_tokens
            for prompt in logged.prompts:
                single = body if prompt is None else body | {"prompt": prompt}
                if (key := request_key(logged.endpoint, single)) in seen:
                    self.result.repeats += 1
                    continue
                seen.add(key)
                model = self._engine.dialect.served_model(self._settings.model or logged.model)
                yield (
                    entry.source,
                    key,
                    GenerationRequest(logged.endpoint, single | {"model": model}),
                    entry.progress,
                )

    async def _try(self, source: str, key: str, request: GenerationRequest) -> Item | None:
        try:
            item = await self._item(source, key, request)
        except (Unauditable, AuditError) as why:
            self._leave_out(source, why)
            return None
        if problem := inconsistency(item):
            raise _not_aligned(source, problem)
        return item

    def _leave_out(self, source: str, why: Unauditable | AuditError) -> None:
        refused = isinstance(why, CallRefused) and why.status < 500 and why.status != 429
        self.result.failed += isinstance(why, AuditError) and not refused
        self.result.left_out[why.reason] += 1
        self.result.examples.setdefault(why.reason, f"{source}: {why.detail or why.reason}")

    async def _item(self, source: str, key: str, request: GenerationRequest) -> Item:
        engine, top_k = self._engine, self.result.top_k
        tokenizer = engine.tokenizer(request.model)
        assert tokenizer is not None
        request.require_plain_tokens()
        engine.dialect.observe(request)  # refuses the options that cannot be audited
        tokens = request.body.get("max_completion_tokens") or request.body["max_tokens"]
        room = (top_k + 1) * (tokens if type(tokens) is int and tokens > 0 else engine.identity.context or 0)
        answer = await engine.connection.call(
            PATHS[request.endpoint], engine.for_recording(request, top_k), room
        )
        with engine.connection.reading("a request"):
            try:
                reply = await engine.read(request, [answer])
            except NotLogprobs:
                raise ConfigError(
                    "the server reports values above 0, such as logits, in place of logprobs"
                ) from None
            seen = delivered(parts_by_choice([answer]))[0]
        text = seen.text.encode(errors="replace").decode()
        self.fingerprints.add(str(answer.get("system_fingerprint")))
        served = await with_real_ids(reply.choices[0], tokenizer)
        if engine.logprob_kind.always_after_penalties and (request.penalised or reply.decoding.exotic):
            raise Unauditable(
                Reason.UNSUPPORTED_OPTION, "this engine's logprobs come after a penalty or a bias"
            )
        if served.misaligned:
            raise _not_aligned(source, f"the logprob at position {served.misaligned[0]} is another token's")
        # With no reference to ask, assume that any unusual option or tool grammar steered the tokens.
        may_steer = reply.decoding.steered or reply.decoding.exotic or request.may_use_grammar
        rows = await self._all_rows(request, served, may_steer)
        ids = served.token_ids[: len(rows)]
        if not ids:
            raise Unauditable(Reason.TOKENS_UNCERTAIN, "the reply's first token is not known")
        stopped = seen.finish_reason == "stop" and (request.sets("stop") or request.sets("stop_token_ids"))
        cut = stopped or len(ids) < len(served.token_ids) + served.dropped or text.endswith("\ufffd")
        pieces = await tokenizer.pieces(ids)
        return Item(
            key=key,
            server=self.origin.key,
            source=source,
            endpoint=request.endpoint,
            request=request.body,
            model=request.model,
            decoding=replace(reply.decoding, steered=may_steer),
            prompt_ids=served.prompt_ids,
            text=text,
            text_is="parsed" if seen.parsed else "cut" if cut else "whole",
            rows=[_position(*each) for each in zip(ids, pieces, rows, strict=True)],
        )

    async def _all_rows(self, request: GenerationRequest, served: Served, steered: bool) -> list[Row]:
        """A row for each position, probing the server for any that the reply left out.

        Such a position's token id may be a guess. Under greedy decoding the right token is the likeliest in
        its row, so the rows end at the first probe that disagrees. A `steered` reply allows no such test,
        so its rows end at the first guess.
        """
        rows = served.rows[: served.certain] if steered else list(served.rows)
        missing = [at for at, row in enumerate(rows) if not row and at not in served.non_finite]
        if not missing:
            return rows
        assert isinstance(self._engine, Prober)
        async with self._engine.probing(
            request.model, self.result.top_k, exclusive=False, salt=fresh_salt()
        ) as probe:
            for at in missing:
                token = served.token_ids[at]
                rows[at] = row = await probe(served.prompt_ids + served.token_ids[:at], token, [])
                if token not in row or not (steered or row[token] == max(row.values())):
                    return rows[:at]
        return rows


def _not_aligned(source: str, problem: str) -> ConfigError:
    return ConfigError(f"{source}: the server's reply is not aligned, so nothing was written: {problem}")


def _position(token: int, piece: str, row: Row) -> Position:
    top = sorted(row.items(), key=lambda entry: (-entry[1], entry[0] != token))

    def margin(rank: int) -> float | None:
        return top[rank - 1][1] - top[rank][1] if len(top) > rank else None

    return Position(
        token=token, piece=piece, logprob=row.get(token), margin_1_2=margin(1), margin_6_7=margin(6), top=top
    )
