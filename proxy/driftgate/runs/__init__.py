"""Runs: storing their records, keeping their verdicts up to date, and reporting on them."""
