"""Points agent harnesses at the server."""
