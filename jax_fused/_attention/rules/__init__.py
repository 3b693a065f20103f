"""`score_mod` and `mask_mod`, from a user's function to a kernel.

`trace.py` turns the function into an expression of scalars. `hoist.py` moves the parts that vary
along only one axis into vectors, which XLA computes beforehand. What is left is evaluated by
`evaluate.py` in the plain back ends, and in the fused ones becomes a policy (`generate.py`) with
which NVRTC compiles our own kernels (`program.py`).
"""
