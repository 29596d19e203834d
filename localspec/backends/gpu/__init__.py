"""The GPU back end: one kernel source, on AMD's cards through HIP and on NVIDIA's through CUDA."""
