"""Benchmarks. `python dev.py benchmarks` installs the peers and runs them all."""
