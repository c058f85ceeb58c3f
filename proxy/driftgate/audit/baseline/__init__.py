"""`--baseline`: `rounds` chooses prompts from a trusted recording, and `item` compares the reply to one."""
