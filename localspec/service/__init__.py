"""The server as a systemd user unit."""
