"""What happened to a sampled request over HTTP: its path, its status, and whether its client left."""

from dataclasses import dataclass, field

from driftgate.core.evidence import AuditError, Neutral, Reason

HEADERS_THAT_MAY_BE_REFUSED = ("content-type", "content-encoding", "anthropic-version")


@dataclass(slots=True)
class HttpFacts:
    path: str
    headers: dict[str, str] = field(default_factory=dict)
    """Those of `HEADERS_THAT_MAY_BE_REFUSED` that it had. The reference gets them if it is asked too."""
    unjudgeable: tuple[Reason, str | None] | None = None
    """Why the reply cannot be judged, as a reason and its detail. The candidate can still fail it."""
    status: int = 200
    streamed: bool = False
    """If not, the payloads are the parts of one body."""
    client_left: bool = False
    cut_by_proxy: bool = False
    """It was block mode that ended the stream, on the client's behalf."""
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
        """For a reply whose client left before it had ended."""
        if self.cut_by_proxy:
            return AuditError(Reason.REFERENCE_TIMEOUT, "a window was not judged within --hold-seconds")
        return self.stall or Neutral(Reason.CLIENT_LEFT)
