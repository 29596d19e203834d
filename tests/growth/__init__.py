"""The work around the model, at a usual size and at ten times that. See `make growth`."""
