"""The ledger: runs and their audits, in SQLite or PostgreSQL. Every call blocks, so make it in a thread.

Each record gets the next position in its run, under the run's lock. Every process that folds a run in that
order has the same verdict.
"""

from driftgate.ledger.database import LedgerError
from driftgate.ledger.runs import OtherBuild, RunGone, StoredRun
from driftgate.ledger.store import Ledger

__all__ = ["Ledger", "LedgerError", "OtherBuild", "RunGone", "StoredRun"]
