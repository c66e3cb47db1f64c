"""What `shardstream inspect` finds out, for the command line to print. Nothing here writes, or needs torch.

`report` gathers it all: facts from the manifest, `statistics` of a `sampling`, a `dryrun` of the order, and `advice`.
"""
