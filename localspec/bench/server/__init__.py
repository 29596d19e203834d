"""The server's overhead over the engine, and its soak test."""
