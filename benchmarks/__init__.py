"""The benchmark. Run it with `scripts/benchmark`; docs/benchmark.md has the method."""
