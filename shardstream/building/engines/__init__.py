"""Engines decide where tasks run, and nothing else."""
