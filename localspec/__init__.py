"""A GGUF runner with exact speculative decoding. The command line is the public interface; modules are internal."""
