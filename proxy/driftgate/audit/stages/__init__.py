"""The three stages of an audit. `examine` reads a reply, and `steps` takes each choice through them."""
