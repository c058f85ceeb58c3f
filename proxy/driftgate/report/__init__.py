"""A run's results as files."""

from driftgate.report.junit import write_junit

__all__ = ["write_junit"]
