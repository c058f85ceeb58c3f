"""The calls to the reference. Each audit makes them through a `Session`, so start at `session`."""
