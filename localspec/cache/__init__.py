"""The KV cache: pages, checkpoints and the prefix cache. It knows no device."""
