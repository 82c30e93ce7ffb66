"""The gateway on real processes. `benchmarks.simulation` measures its policy at scale."""
