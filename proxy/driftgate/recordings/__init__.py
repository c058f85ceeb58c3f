"""Recordings: one server's greedy replies with their top rows, in a file that can be checked on its own.

model    what a recording holds, and what makes an item sound
file     writing and reading the file, with its digests
golden   importing golden files
"""

from driftgate.recordings.file import RecordingWriter, open_recording
from driftgate.recordings.model import Item, Origin, Recording, request_key, unsound

__all__ = ["Item", "Origin", "Recording", "RecordingWriter", "open_recording", "request_key", "unsound"]
