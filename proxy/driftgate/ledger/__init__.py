"""The ledger: runs and their audits, in SQLite. Every call blocks, so make them off the event loop."""

from driftgate.ledger.store import Ledger, LedgerError, StoredRun

__all__ = ["Ledger", "LedgerError", "StoredRun"]
