"""What happened to a sampled request over HTTP: its path, its status, and whether its client left."""

from dataclasses import dataclass, field

from driftgate.core.evidence import AuditError, Neutral, Reason

HEADERS_THAT_MAY_BE_REFUSED = ("content-type", "content-encoding", "anthropic-version")


@dataclass(slots=True)
class HttpFacts:
    path: str
    headers: dict[str, str] = field(default_factory=dict)
    """The request's `HEADERS_THAT_MAY_BE_REFUSED`. They go to the reference when a refusal is checked."""
    unjudgeable: tuple[Reason, str | None] | None = None
    """Why the reply cannot be judged, as a reason and its detail. A candidate's error still counts."""
    status: int = 200
    streamed: bool = False
    """If true, the sample's payloads are a stream's events. If false, they are parts of one body."""
    client_left: bool = False
    cut_by_proxy: bool = False
    """Block mode ended the stream early. `client_left` is then set too."""
    stalled_for: float | None = None
    """The candidate's silence when the client left, in seconds, if that was over the policy's limit."""

    @property
    def stall(self) -> AuditError | None:
        if self.stalled_for is None:
            return None
        detail = f"the client left after {self.stalled_for:,.0f} s of silence. See the policy's stall_seconds"
        return AuditError(Reason.CANDIDATE_STALLED, detail)

    @property
    def why_unfinished(self) -> AuditError | Neutral:
        """The outcome for a reply that the client, or block mode, cut off before its end."""
        if self.cut_by_proxy:
            return AuditError(
                Reason.REFERENCE_TIMEOUT, "a window's check failed, or outlasted --hold-seconds"
            )
        return self.stall or Neutral(Reason.CLIENT_LEFT)
