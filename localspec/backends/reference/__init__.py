"""The torch back end: every op in plain fp32, as the reference for the kernels."""
