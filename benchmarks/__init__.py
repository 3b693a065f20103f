"""Speed against XLA, cuDNN and other peers. Run `python -m benchmarks` on a GPU."""
