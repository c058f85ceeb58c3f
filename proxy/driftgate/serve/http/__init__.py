"""HTTP between the clients and a model server. Nothing here knows about audits."""
