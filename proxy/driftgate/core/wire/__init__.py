"""The OpenAI wire shapes and server-sent events, with no I/O."""
