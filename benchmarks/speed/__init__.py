"""The workloads that `python -m benchmarks speed` times, in JAX and in PyTorch."""
