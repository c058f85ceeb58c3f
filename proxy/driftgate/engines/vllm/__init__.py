"""vLLM. Start at `engine`. Each other module reads its replies, or uses one optional route or feature."""
