"""The salt under which screens of long prompts share the reference's prefix cache.

An agent's step adds a little to a prompt that was already seen, so a screen under the shared salt computes
only what is new. Such a screen is *warm*. It can clear a reply, but only a cold probe can convict.
"""

import hashlib
import secrets
import time

from driftgate.audit.calls.trust import Trust
from driftgate.core.wire.jsontext import dump
from driftgate.engines import Engine

ROTATE_SECONDS = 3600
"""Bounds how long a bad entry can live. Each rotation costs a cold prefill for each live conversation."""
_RETRY_SECONDS = 300


class SharedCache:
    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self.trust = Trust("cache", "Auditing long prompts on a cold cache")
        self._secret = b""
        self._expires = 0.0
        self._engine: Engine | None = None
        self._missing_until = 0.0

    def salt(self, engine: Engine, client_salt: object) -> str | None:
        """None while audits must be cold. Clients with different salts of their own get different ones."""
        if not self.enabled or self.trust.fault:
            return None
        if engine is not self._engine or time.monotonic() >= self._expires:
            self._engine, self._secret = engine, secrets.token_bytes(32)
            self._expires = time.monotonic() + ROTATE_SECONDS
        return hashlib.blake2b(dump(client_salt), key=self._secret, digest_size=16).hexdigest()

    def doubt(self, fault: str) -> None:
        """Stop trusting the cache, and change the salts so that nothing cached so far is read again."""
        self.trust.contradicted(fault)
        self._engine = None

    def found_missing(self) -> None:
        """Note that the reference caches nothing. Change the salts, so that the next try starts cold."""
        self._missing_until, self._engine = time.monotonic() + _RETRY_SECONDS, None

    @property
    def missing(self) -> bool:
        return time.monotonic() < self._missing_until
