"""The HIP and CUDA runtimes behind one driver."""
