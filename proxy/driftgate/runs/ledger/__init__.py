"""The ledger stores runs and their audits in SQLite or PostgreSQL. Its calls block, so use a thread.

Each record gets the next position in its run, under the run's lock. Every process counts a run's records in
that order, so all of them reach the same verdict. Start at `store.Ledger`.
"""

from driftgate.runs.ledger.database import LedgerError
from driftgate.runs.ledger.runs import OtherBuild, RunGone, StoredRun
from driftgate.runs.ledger.store import Ledger

__all__ = ["Ledger", "LedgerError", "OtherBuild", "RunGone", "StoredRun"]
