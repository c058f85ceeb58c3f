import importlib
import random
import sys
from pathlib import Path

import bench.fuzz
from bench.fuzz.mutate import with_odd_value

TARGETS = ("sse", "replies", "logs")
SECONDS_PER_INPUT = 10


def main(name: str, how_long: str, *flags: str) -> None:
    try:
        atheris = importlib.import_module("atheris")
    except ImportError:
        sys.exit(bench.fuzz.__doc__)
    with atheris.instrument_imports(include=["driftgate"]):
        target = importlib.import_module(f"bench.fuzz.{name}")

    def mutate(data: bytes, max_size: int, seed: int) -> bytes:
        rng = random.Random(seed)
        changed = with_odd_value(data, rng) if name != "sse" and rng.random() < 0.6 else None
        return (changed or bytes(atheris.Mutate(data, max_size)))[:max_size]

    corpus = Path("build/fuzz", name, "corpus")
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    inputs = [f"-max_total_time={how_long}", str(corpus)] if how_long.isdecimal() else [how_long]
    options = [f"-artifact_prefix={corpus.parent}/", f"-timeout={SECONDS_PER_INPUT}", "-print_final_stats=1"]
    atheris.Setup([sys.argv[0], *options, *flags, *inputs], target.check, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in TARGETS:
        sys.exit(bench.fuzz.__doc__)
    main(*sys.argv[1:])
