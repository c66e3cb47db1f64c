"""What `shardstream inspect` finds out, for the command line to print. Nothing here writes, or needs torch.

`report` gathers it all: facts from the manifest, column statistics of a sample, a dry run of an epoch, and advice.
"""
