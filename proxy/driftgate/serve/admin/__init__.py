"""The operator's port: verdict, dashboard, metrics, rollout gates and control. It never carries traffic."""

from driftgate.serve.admin.app import admin_app
from driftgate.serve.admin.proxy import Proxy

__all__ = ["Proxy", "admin_app"]
