"""Every setting, as one field. Each is a flag, a `DRIFTGATE_*` variable and a key of the `--config` file."""

import socket
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

from pydantic import Field, SecretStr, ValidationError
from pydantic_settings import BaseSettings, EnvSettingsSource, NoDecode, SettingsConfigDict

from driftgate.core.config import ConfigError, bad_value, printable, read_toml, tls_context, unknown_key
from driftgate.core.evidence.binding import SELF
from driftgate.core.evidence.reasons import Role
from driftgate.core.setting_types import (
    Address,
    Count,
    Key,
    Listener,
    Name,
    NameMap,
    NotNegative,
    Positive,
    Rate,
    ReferenceUrl,
    ServerUrl,
    ShardOfMany,
    Webhook,
)
from driftgate.engines import ENGINES, Server
from driftgate.engines.connection import Connection
from driftgate.engines.http.upstream import Upstream

MIB = 1 << 20

if TYPE_CHECKING:
    EngineName = str
else:
    EngineName = Literal["auto", *ENGINES]
Mode = Literal["log", "block"]


class CommandSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="DRIFTGATE_", env_ignore_empty=True, frozen=True)

    run: str = Field("", description="Names the build under test, such as by its image digest.")
    ca_file: Path | None = Field(None, description="PEM file of a private CA, trusted for https servers.")
    log_format: Literal["auto", "json", "console"] = Field(
        "auto", description="auto is console on a terminal, and JSON elsewhere."
    )

    def connect(self, role: Role, timeout: float, url: str | None = None) -> Server:
        """Make a `Server` from the settings named after `role`: `candidate`, `candidate_key` and so on."""
        named = "candidate" if role == "reference" and getattr(self, role, None) == SELF else role
        key: SecretStr | None = getattr(self, f"{named}_key")
        secret, tls = key.get_secret_value() if key else None, tls_context(self.ca_file)
        logprobs = getattr(self, f"{named}_logprobs", None)
        return Server(
            Connection(role, url or getattr(self, named), secret, timeout, tls),
            getattr(self, f"{named}_engine", "auto"),
            logprobs if logprobs in ("raw", "processed") else None,
        )


class LogSettings(CommandSettings):
    """For the commands that read request logs."""

    body_field: str | None = Field(None, description="Where each record of an access log holds the request.")
    model: str | None = Field(None, description="Ask for this model, whatever the log says.")
    limit: Count | None = Field(None, description="Read no more than this many requests.")


class OfflineSettings(CommandSettings):
    """For the commands that end in a verdict."""

    resume: bool = Field(False, description="Go on with the last such run, and audit nothing twice.")
    junit: Path | None = Field(None, description="Also write the result to this file, as JUnit XML.")


class LedgerSettings(CommandSettings):
    ledger: str = Field("driftgate.db", min_length=1, description="SQLite file, or a postgresql:// URL.")


class Settings(LedgerSettings):
    """What every command that audits needs, apart from the two servers' URLs."""

    reference_key: Key | None = Field(None, description="API key for driftgate's calls to the reference.")
    reference_engine: EngineName = Field("auto", description="The reference's dialect.")
    model_map: NameMap = Field({}, description="A model's name on the candidate, and on the reference.")
    policy: str = Field("default", description="A shipped policy's name, or a TOML file.")
    reference_concurrency: Count = Field(4, description="Audits that may use the reference at once.")
    reference_tokens_per_second: Positive = Field(
        20_000, description="Tokens that the reference computes per second, at most. Cached ones are free."
    )
    reference_max_tokens: Count | None = Field(
        None, description="Longest prompt plus reply to audit, if less than the reference's context."
    )
    reference_top_k: Annotated[int, Field(ge=1, le=100)] = Field(
        20, description="Alternatives asked of the reference at each position."
    )
    reference_timeout: Positive = Field(
        120, description="Seconds that one call to the reference may take, for each 4,096 tokens of prompt."
    )
    probe: Literal["token-ids", "top-k"] = Field(
        "token-ids", description="Use top-k if a vLLM reference also serves users who ask for logprobs."
    )


class GeneratingSettings(Settings):
    """For the commands that have a server generate the replies to audit."""

    reference_cache: Literal["warm", "cold"] = Field(
        "warm", description="warm lets audits of long prompts share the reference's prefix cache."
    )
    remote_images: Literal["skip", "send"] = Field(
        "skip", description="send lets the reference fetch the image URLs that clients name."
    )
    keep_content: Literal["none", "violations", "all"] = Field(
        "none", description="Which audits keep their prompt, reply and token ids in the ledger."
    )
    candidate_timeout: Positive = Field(900, description="Seconds that the candidate may stay silent.")
    queue_mib: Positive = Field(256, description="Memory for sampled replies that await their audit.")
    max_reply_mib: Positive = Field(64, description="Largest sampled reply that is audited.")


class PairSettings(CommandSettings):
    """For the commands that have both servers running."""

    candidate: ServerUrl = Field(description="URL of the server under test.")
    reference: ReferenceUrl = Field(description="URL of the trusted server, or self if there is only one.")
    candidate_key: Key | None = Field(None, description="API key for driftgate's own calls to the candidate.")
    candidate_engine: EngineName = Field("auto", description="The candidate's dialect.")

    @property
    def reference_at(self) -> str:
        return self.candidate if self.reference == SELF else self.reference

    @property
    def audits_itself(self) -> bool:
        """Whether the candidate is its own reference.

        Equal URLs are not enough: a gateway may route to two servers by model name or by API key.
        """
        routed = (
            getattr(self, "model_map", None) or getattr(self, "reference_key", None) != self.candidate_key
        )
        return self.reference == SELF or (self.reference == self.candidate and not routed)


class AuditSettings(PairSettings, GeneratingSettings):
    baseline: Path | None = Field(
        None, description="A trusted build's recording. A few of its prompts are tried on each new build."
    )
    candidate_logprobs: Literal["auto", "raw", "processed"] = Field(
        "auto",
        description="Whether the candidate's logprobs are from before its sampler's settings (raw) or after "
        "them (processed). auto finds out with a trial.",
    )
    evidence: Literal["logprobs", "ids", "text"] = Field(
        "logprobs", description="What a sampled request asks the candidate for. text leaves it unchanged."
    )


class ServeSettings(AuditSettings):
    listen: Listener = Field(Address("127.0.0.1", 8400), description="Where clients connect.")
    admin: Listener = Field(Address("127.0.0.1", 8401), description="Where the verdict is served.")
    workers: Annotated[int, Field(ge=1, le=64)] = Field(1, description="Processes that relay traffic.")
    sample_rate: Rate = Field(0.05, description="Share of generation requests that is audited.")
    large_sample_rate: Rate = Field(0, description="A heavier rate for requests of 4,096 bytes or more.")
    tools_sample_rate: Rate = Field(0, description="A heavier rate for requests with tools.")
    mode: Mode = Field("log", description="block holds each sampled reply for its audit.")
    on_fail: Literal["reject", "reference", "continue"] = Field(
        "reject", description="What block mode does with generation requests once the verdict is fail."
    )
    breaker_scope: Literal["run", "replica", "model"] = Field(
        "run", description="What a fail stops: everything, or only the replicas or models that caused it."
    )
    replica: Name | None = Field(
        None, description="Names this replica in its audits, if not the host's name."
    )
    fleet: Name | None = Field(
        None, description="Proxies that give one name share a run, whatever their URLs."
    )
    preflight: Literal["auto", "off"] = Field(
        "auto", description="auto compares tokenizers and templates in the background, on each new build."
    )
    admin_token: Key | None = Field(
        None, description="Guards admin routes that change state or show content."
    )
    webhook: Webhook | None = Field(None, description="URL to POST to when the verdict changes.")
    keep_days: Positive | None = Field(None, description="Delete older audits. The verdict stays as it is.")
    hold: Literal["reply", "window"] = Field(
        "reply", description="What block mode holds of a stream. window releases its text as it is verified."
    )
    on_violation: Literal["reject", "reference"] = Field(
        "reject", description="reference replaces a withheld reply with the reference's own answer."
    )
    hold_seconds: Positive = Field(
        30, description="How long block mode waits for the audit of a reply or a window."
    )
    on_unfinished: Literal["release", "reject"] = Field(
        "release", description="What block mode does with a reply whose audit cannot finish."
    )
    capture: Path | None = Field(None, description="Write every generation request to this file, for replay.")
    capture_mib: Positive = Field(256, description="Size at which the capture is rotated.")
    capture_files: Count = Field(9, description="Rotated captures that are kept. The oldest is deleted.")
    max_body_mib: Positive = Field(128, description="Largest request body. A larger one gets a 413.")
    max_requests: Count = Field(10_000, description="Requests in flight at once. One more gets a 503.")
    candidate_keepalive: NotNegative = Field(
        1, description="Seconds that an idle connection to the candidate is reused. 0 never reuses one."
    )
    drain_seconds: Positive = Field(120, description="How long open requests get to finish after SIGTERM.")
    drain_audit_seconds: Positive = Field(5, description="How long queued audits get after that.")

    @property
    def replica_name(self) -> str:
        return self.replica or socket.gethostname()

    def upstream(self, url: str) -> Upstream:
        """A connection pool for relaying the clients' requests to the server at `url`."""
        tls = tls_context(self.ca_file) if url.startswith("https") else None
        return Upstream(url, tls, self.candidate_keepalive, self.candidate_timeout)

    @property
    def fails_over(self) -> bool:
        """Whether block mode may have the reference answer clients."""
        return "reference" in (self.on_fail, self.on_violation)


class ReplaySettings(AuditSettings, LogSettings, OfflineSettings):
    speed: Positive | None = Field(None, description="Keep the logged pacing, this many times as fast.")
    shard: Annotated[ShardOfMany | None, NoDecode] = Field(
        None, description="Replay only this part of the logs. The shards share --ledger and --run."
    )
    shard_wait: NotNegative = Field(
        3600, description="Seconds that a shard waits for the others, so that its verdict is the whole log's."
    )
    until_decided: bool = Field(False, description="Stop at the first pass or fail.")
    concurrency: Count = Field(4, description="Requests sent to the candidate at once.")


class DrillSettings(AuditSettings):
    seconds: Positive = Field(300, description="How long to go on, if nothing is decided sooner.")
    seed: int = Field(0, description="Another seed gives other requests.")
    model: str | None = Field(None, description="Try this model alone.")
    concurrency: Count = Field(8, description="Requests sent to the candidate at once.")
    junit: Path | None = Field(None, description="Also write the result to this file, as JUnit XML.")
    keep_content: Literal["none", "violations", "all"] = Field(
        "violations", description="Which audits keep their prompt, reply and token ids in the ledger."
    )


class CalibrateSettings(GeneratingSettings, LogSettings):
    control: ServerUrl | None = Field(None, description="URL of a server that is known to be good.")
    reference: ServerUrl | None = Field(None, description="URL of the trusted server.")
    control_key: Key | None = Field(None, description="API key for the control.")
    control_engine: EngineName = Field("auto", description="The control's dialect.")
    concurrency: Count = Field(8, description="Requests sent to the control at once. Batching adds noise.")

    def as_replay(self) -> ReplaySettings:
        """The settings for a replay in which the control build is the candidate."""
        if missing := [flag(name) for name in ("control", "reference") if getattr(self, name) is None]:
            raise ConfigError(f"calibrating on a log needs {' and '.join(missing)}")
        return ReplaySettings.model_construct(
            **{name.replace("control", "candidate"): value for name, value in self}
        )


class RecordSettings(LogSettings):
    server: ServerUrl = Field(description="URL of the server to record.")
    server_key: Key | None = Field(None, description="API key for the server.")
    server_engine: EngineName = Field("auto", description="The server's dialect.")
    top_k: Annotated[int, Field(ge=2, le=128)] = Field(
        100, description="Alternatives to save at each position."
    )
    max_tokens: Count = Field(256, description="The reply's length, for a request that sets none.")
    concurrency: Count = Field(1, description="Requests sent at once. Batching can change the numbers.")
    timeout: Positive = Field(900, description="Seconds that one reply may take.")
    stands_in_for: str | None = Field(
        None, description="If this server is only a proxy for the real reference, say for what."
    )


class CompareSettings(Settings, OfflineSettings):
    candidate: ServerUrl | None = Field(None, description="URL of a live server under test.")
    reference: ServerUrl | None = Field(None, description="URL of a live trusted server, or of the control.")
    candidate_key: Key | None = Field(None, description="API key for the candidate.")
    candidate_engine: EngineName = Field("auto", description="The candidate's dialect.")
    model: str | None = Field(None, description="The model's name on the live server.")
    max_kl: NotNegative | None = Field(
        None, description="Bound on KL at the first divergence. The policy then defaults to first-divergence."
    )


class ExplainSettings(Settings):
    candidate_key: Key | None = Field(None, description="API key for the candidate.")


class DoctorSettings(PairSettings):
    reference_key: Key | None = Field(None, description="API key for the reference.")
    reference_engine: EngineName = Field("auto", description="The reference's dialect.")
    model: str | None = Field(None, description="The candidate's model to try, if not the first it lists.")
    model_map: NameMap = Field({}, description="A model's name on the candidate, and on the reference.")
    policy: str = Field("default", description="The policy whose limits the trials are held to.")
    reference_top_k: Annotated[int, Field(ge=1, le=100)] = Field(
        20, description="Alternatives that audits will ask of the reference."
    )
    probe: Literal["token-ids", "top-k"] = Field(
        "token-ids", description="top-k never sends logprob_token_ids. Use it if the reference serves users."
    )
    timeout: Positive = Field(120, description="Seconds that one call may take.")


_COMMANDS = (
    ServeSettings,
    ReplaySettings,
    DrillSettings,
    CalibrateSettings,
    RecordSettings,
    CompareSettings,
    DoctorSettings,
)

S = TypeVar("S", bound=CommandSettings)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def load_settings(kind: type[S], flags: dict[str, Any], config: Path | None = None) -> S:
    """Flags override environment variables, which override the config file."""
    in_file = _read_config(config, kind) if config else {}
    in_env = EnvSettingsSource(kind)()
    # In compare, the URLs that are given decide what is compared. Take them only from flags, since the
    # environment and the config file may hold URLs that are meant for serve.
    if issubclass(kind, CompareSettings):
        flags = {"candidate": None, "reference": None} | flags
    try:
        return kind(**(in_file | in_env | flags))
    except ValidationError as error:
        lines = []
        for each in error.errors():
            name = str(each["loc"][0])
            if name in flags or name not in in_file | in_env:
                source = flag(name)
            else:
                source = f"DRIFTGATE_{name.upper()}" if name in in_env else f"{config}: {name}"
            secret = name.endswith(("_key", "_token")) or (
                name == "webhook" and each["type"] != "value_error"
            )
            problem = "should be a line of text" if secret else bad_value(each)
            lines.append(f"{source} {problem}")
        raise ConfigError("\n".join(lines)) from None


def _read_config(config: Path, kind: type[CommandSettings]) -> dict[str, Any]:
    """One file may serve every command, so keys of the other commands are passed over."""
    values = {key.replace("-", "_"): value for key, value in read_toml(config).items()}
    if (version := values.pop("version", 1)) != 1:
        raise ConfigError(f"{config}: version: this release reads version 1, not {version!r:.60}")
    known = {name: None for command in _COMMANDS for name in command.model_fields}
    for key in values:
        if key not in known:
            raise ConfigError(f"{config}: {printable(key)}: {unknown_key(key, known)}")
    return {key: value for key, value in values.items() if key in kind.model_fields}
