"""RemoteDataLoader: batches made on a Ray cluster.

In the trainer, `loader` and `passes` turn an epoch into tasks, `crew` hands them to the process's one `pool` of Ray
actors, and `job` decides which worker gets which. The workers run `work`. `parcels` and `modules` carry objects and
the user's code between the two.
"""

from shardstream.training.remote.loader import RemoteDataLoader

__all__ = ["RemoteDataLoader"]
