"""One sampled request in the auditor's own process."""

from typing import TYPE_CHECKING

from driftgate.audit.collector import Collector
from driftgate.evidence import Record
from driftgate.wire.request import Api

if TYPE_CHECKING:
    from driftgate.audit.auditor import Auditor


class Sample(Collector):
    def __init__(self, auditor: "Auditor", api: Api, record: Record) -> None:
        self.run = auditor.recorder.run
        self.keep_content = auditor.settings.keep_content
        self._auditor = auditor
        super().__init__(api, record, auditor.candidate.engine, self.run.policy, auditor.budget)

    def observed(self, body: bytes) -> bytes | None:
        return self.observe(body, self._auditor.settings.evidence, self._auditor.candidate.trouble)

    def _enqueue(self) -> None:
        self._auditor.enqueue(self)

    def _file(self) -> None:
        if not (
            self.record.item and self.record.reason == "shutdown"
        ):  # a logged one is replayed on resuming
            self._auditor.recorder.add(self.run, self.record, self.recorded)
