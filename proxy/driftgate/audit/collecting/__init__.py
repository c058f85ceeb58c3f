"""The part of an audit that runs in the request's path, and so never waits. Start at `collector`."""
