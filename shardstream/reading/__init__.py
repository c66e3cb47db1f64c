"""The read path: fetch blocks into a window, pass its records through the stages, and cut batches."""
