"""The `ladder` command: what surrounds training, and does not vary with parallelism."""
