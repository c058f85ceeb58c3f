"""driftgate, with the stacks of its forked processes sampled by CPU time.

`python -m bench.relay.profiled FOLDER serve ...` runs it. SIGUSR2 makes a process write the stacks since the
last such signal to FOLDER/PID, as JSON. The time of other threads goes to wherever the main one is.
"""

import json
import os
import runpy
import signal
import sys
from collections import Counter
from pathlib import Path
from traceback import walk_stack
from types import CodeType, FrameType

_INTERVAL_SECONDS = 0.001


def _sample_after_fork(folder: Path) -> None:
    stacks: Counter[tuple[CodeType, ...]] = Counter()

    def note(number: int, frame: FrameType | None) -> None:
        stacks[tuple(each.f_code for each, _ in walk_stack(frame))] += 1

    def write(number: int, frame: FrameType | None) -> None:
        named: Counter[str] = Counter()
        for stack, count in list(stacks.items()):
            named[" ".join(f"{code.co_filename}:{code.co_qualname}" for code in stack)] += count
        stacks.clear()
        (draft := folder / "draft").write_text(json.dumps(named))
        draft.rename(folder / str(os.getpid()))

    signal.signal(signal.SIGPROF, note)
    signal.signal(signal.SIGUSR2, write)
    os.register_at_fork(
        after_in_child=lambda: signal.setitimer(signal.ITIMER_PROF, _INTERVAL_SECONDS, _INTERVAL_SECONDS)
    )


if __name__ == "__main__":
    _sample_after_fork(Path(sys.argv.pop(1)))
    runpy.run_module("driftgate", run_name="__main__")
