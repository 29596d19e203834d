"""Chat templates, and the sandbox that renders them."""
