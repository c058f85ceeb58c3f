"""The ledger stores runs and their audits in SQLite or PostgreSQL. Its calls block, so use a thread.

Each record gets the next position in its run, under the run's lock. Every process counts a run's records in
that order, so all of them reach the same verdict. Start at `store.Ledger`.
"""

from driftgate.ledger.database import LedgerError
from driftgate.ledger.runs import OtherBuild, RunGone, StoredRun
from driftgate.ledger.store import Ledger

__all__ = ["Ledger", "LedgerError", "OtherBuild", "RunGone", "StoredRun"]
