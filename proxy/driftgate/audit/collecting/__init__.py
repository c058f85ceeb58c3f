"""The part of an audit that runs beside the traffic, and waits for nothing. Start at `collector`."""
