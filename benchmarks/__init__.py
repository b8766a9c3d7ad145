"""Timings beside peers. Run `python -m benchmarks` from the repository's root."""
