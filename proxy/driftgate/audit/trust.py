"""Whether the reference's one-call scoring can be believed."""

import structlog

log = structlog.get_logger()


class ScoringTrust:
    """Trust is lost at the first contradiction, and regained once scoring has matched several probes."""

    def __init__(self) -> None:
        self.fault: str | None = None
        self._matches = 0

    def contradicted(self, fault: str) -> None:
        if self.fault is None:
            log.warning("scoring not trusted", detail=f"Auditing by probes, because {fault}.")
        self.fault, self._matches = fault, 0

    def matched(self, needed: int) -> None:
        self._matches += 1
        if self.fault is not None and self._matches >= needed:
            log.info("scoring trusted again")
            self.fault = None
