"""Which builds answer at one URL, by the fingerprints in their replies.

A fingerprint that was never seen is a new build. It replaces the others at once, which starts a new run, so
that it does not inherit their pass. If an earlier fingerprint comes back, several builds share the URL. They
then get one joint name, so that the run does not change with every reply.
"""

from driftgate.core.evidence.binding import BETWEEN_BUILDS

PATIENCE = 100
"""A build counts as gone after this many replies from others. This doubles each time a gone build returns."""

_REMEMBERED = 16


class AnsweringBuilds:
    def __init__(self) -> None:
        self._last_seen: dict[str, int] = {}
        self._answering: set[str] = set()
        self._timed_out: set[str] = set()
        self._replies = 0
        self._patience = PATIENCE

    def note(self, fingerprint: str) -> str:
        """Count a reply, and name the builds that are answering."""
        self._replies += 1
        if self._last_seen.pop(fingerprint, None) is None:
            self._answering.clear()
        elif fingerprint in self._timed_out:
            self._patience *= 2
        self._last_seen = dict([*self._last_seen.items(), (fingerprint, self._replies)][-_REMEMBERED:])
        oldest = self._replies - self._patience
        silent = {each for each in self._answering if self._last_seen.get(each, oldest) <= oldest}
        self._answering = self._answering - silent | {fingerprint}
        self._timed_out = (self._timed_out | silent).intersection(self._last_seen) - {fingerprint}
        return BETWEEN_BUILDS.join(sorted(self._answering))
