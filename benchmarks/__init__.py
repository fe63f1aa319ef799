"""The benchmark harness. `python -m benchmarks --help` lists the suites."""
