"""The operator's HTTP port."""

from driftgate.admin.app import admin_app

__all__ = ["admin_app"]
