"""A seeded mix of clients and faults against a real `driftgate serve`, on loopback (Linux only).

    python -m bench.soak [SECONDS [SEED]] [SERVE_FLAGS]
    python -m bench.soak 30 7 --workers 2
    python -m bench.soak 120 1 --mode block --hold window --hold-seconds 1

Each request is an `Order`, whose nonce decides every byte of it and of its reply. `servers` answers it, or
breaks as the order says. `clients` sends it, and `judge` compares what came back, and at the end reconciles
the candidate's count with the ledger and the log. `phases` adds the faults that are not one request's.

The seed fixes each client's orders, but not their timing, nor which of them the proxy samples. The exit
status is 1 if a check failed, and the log and the ledger are then kept.
"""
