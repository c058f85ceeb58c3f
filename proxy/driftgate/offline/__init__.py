"""Working without live traffic: from logs, from recordings, or from the ledger."""
