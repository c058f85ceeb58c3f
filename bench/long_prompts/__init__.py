"""What long conversations cost the reference and the proxy. `python -m bench.long_prompts`"""
