"""vLLM. Start at `engine`. `replies` reads tokens and logprobs, and each other module serves one feature."""
