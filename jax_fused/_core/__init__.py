"""What every op stands on: argument checks, primitives, sharding and the CUDA extension."""
