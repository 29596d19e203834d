"""One thin adapter for each API, from its JSON to a request and from events back to its JSON."""
