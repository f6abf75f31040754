"""Benchmarks beside other queues. Run `python -m benchmarks --help`."""
