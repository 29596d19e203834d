"""The HTTP server. It sees only the engine's requests and events."""
