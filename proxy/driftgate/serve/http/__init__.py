"""HTTP between the clients and the proxy. Nothing here knows about audits."""
