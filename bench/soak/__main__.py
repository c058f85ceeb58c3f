import asyncio
import shutil
import sys
import tempfile
import textwrap
from itertools import takewhile
from pathlib import Path

import bench.soak
from bench.soak.phases import Soak


def main(arguments: list[str]) -> int:
    numbers = [int(each) for each in takewhile(str.isdecimal, arguments[:2])]
    flags = arguments[len(numbers) :]
    if flags and (not flags[0].startswith("--") or flags[0] == "--help"):
        print(bench.soak.__doc__, file=sys.stderr)
        return 2
    seconds, seed = numbers + [120, 1][len(numbers) :]
    folder = Path(tempfile.mkdtemp(prefix="driftgate-soak-"))
    print(f"Soaking for {seconds} s, with seed {seed}.", flush=True)
    soak = Soak(seconds, seed, flags, folder)
    try:
        asyncio.run(soak.run())
    except ChildProcessError as error:
        print(error, file=sys.stderr)
        return 1
    finally:
        for line in soak.findings.lines():
            print(textwrap.fill(line, 110, subsequent_indent="    "))
    if soak.findings.failed:
        print(f"\nThe log and the ledger are in {folder}.")
        return 1
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
