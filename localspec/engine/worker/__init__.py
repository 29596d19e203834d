"""The engine in a process of its own, under a watchdog."""
