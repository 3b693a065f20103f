"""Speed against XLA and cuDNN. Run `python -m benchmarks` on a GPU."""
