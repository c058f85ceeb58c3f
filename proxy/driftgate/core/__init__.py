"""The rules and the data, as values in and values out: no network, no database and no event loop."""
