"""What does the relay cost, beside other relays? `python -m bench.relay --help`

Everything runs on loopback, on Linux, and driftgate is driven only through its command line and HTTP.

- The servers: `model`, `dialect`, `mock` and `bulk` play vLLM, and `bare` is the plainest aiohttp relay.
- The load: `traffic` makes requests, `client` sends and checks one, and `load` arranges many.
- The rig: `processes` starts programs, `relays` knows each relay, `rig` joins them, and `tree` meters them.
- The parts, each of which prints tables: `cpu`, `first_token`, `stall`, `memory`, `large` and `churn`.
"""


class BenchError(RuntimeError):
    """Something happened that would make the figures meaningless."""
