"""Speed and acceptance measurements."""
