"""What tests and tunes the kernels on the user's own card."""
