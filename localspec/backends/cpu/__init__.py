"""The cpu back end: the native kernels, on a pool of threads."""
