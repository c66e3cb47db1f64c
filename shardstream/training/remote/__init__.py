"""RemoteDataLoader: batches made on a Ray cluster.

In the trainer, `workers` turns a stream's steps into requests, and `map_loader` a sampler's batches. They go through
`shardstream.workers.ray` to the remote workers, which run `work`.
"""

from shardstream.training.remote.loader import RemoteDataLoader

__all__ = ["RemoteDataLoader"]
