"""The server's speed with several clients, its overhead over the engine, and its soak test."""
