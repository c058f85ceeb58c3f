"""driftgate answers one question: does this inference server produce what the trusted one would?

The code and the docs use six words:

candidate   The server under test. It serves the clients.
reference   The trusted server. It scores what the candidate served.
evidence    What is known of one served reply: its tokens, and each server's logprobs for them.
audit       The judging of one reply: observe, screen, probe, blame. It ends in one outcome.
run         The audits of one candidate build against one reference under one policy.
verdict     What a run shows: pass, fail or undecided.
"""
