"""What the tests share: a float64 oracle, its error model, and ways to pose problems."""
