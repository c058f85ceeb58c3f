"""Whether a shortcut of the reference, its one-call scoring or its prefix cache, can be believed."""

import structlog

log = structlog.get_logger()


class Trust:
    """Trust is lost at the first contradiction, and regained after several matches in a row."""

    def __init__(self, subject: str, meanwhile: str) -> None:
        """`meanwhile` says what audits do while `subject` is not trusted."""
        self.fault: str | None = None
        self._subject, self._meanwhile = subject, meanwhile
        self._matches = 0

    @property
    def proven(self) -> bool:
        """Whether the shortcut is trusted, and has matched a second answer at least once."""
        return self.fault is None and self._matches > 0

    def contradicted(self, fault: str) -> None:
        if self.fault is None:
            log.warning(f"{self._subject} not trusted", detail=f"{self._meanwhile}, because {fault}.")
        self.fault, self._matches = fault, 0

    def matched(self, needed: int) -> None:
        self._matches += 1
        if self.fault is not None and self._matches >= needed:
            log.info(f"{self._subject} trusted again")
            self.fault = None
