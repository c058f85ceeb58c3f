"""One sampled request in the auditor's own process."""

import time
from typing import TYPE_CHECKING

from driftgate.audit.collector import Collector
from driftgate.evidence import EvidenceLevel, Reason, Record

if TYPE_CHECKING:
    from driftgate.audit.auditor import Auditor


class Sample(Collector):
    def __init__(self, auditor: "Auditor", api: str | None, record: Record) -> None:
        self.run = auditor.recorder.run
        self.run.open_audits[record.id] = record.time
        self.keep_content = auditor.settings.keep_content
        self._auditor = auditor
        self.engine = auditor.candidate.engine
        super().__init__(
            api, record, self.engine.dialect if self.engine else None, self.run.policy, auditor.budget
        )

    def _level(self) -> EvidenceLevel:
        allowance = self._auditor.step_down.allowance(time.time())
        return allowance.level(self.record.traits, self._auditor.settings.evidence)

    def _why_no_engine(self) -> str | None:
        return self._auditor.candidate.trouble

    def _enqueue(self) -> None:
        self._auditor.enqueue(self)

    def _file(self) -> None:
        replayed_on_resuming = self.record.item and self.record.reason == Reason.SHUTDOWN
        if not replayed_on_resuming:
            self._auditor.file(self.run, self.record, self.recorded)
