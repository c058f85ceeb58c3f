"""Auditing a reply that came with no token ids or logprobs. Start at `retokenize`."""
