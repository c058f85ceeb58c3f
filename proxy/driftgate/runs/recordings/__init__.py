"""Recordings: one server's greedy replies and their top logprobs, saved in a file for later comparison.

model    what a recording holds, and the check that a reply's tokens, logprobs and text agree
file     writing and reading the file, with digests that reveal any edit
golden   importing "golden files", which are recordings that other tools wrote
"""

from driftgate.runs.recordings.file import RecordingWriter, open_recording
from driftgate.runs.recordings.model import Item, Origin, Recording, inconsistency, request_key

__all__ = ["Item", "Origin", "Recording", "RecordingWriter", "inconsistency", "open_recording", "request_key"]
