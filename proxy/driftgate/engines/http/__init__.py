"""HTTP/1.1 to a model server, for the clients' requests and for driftgate's own calls alike."""
