"""Running work on a Ray cluster.

`cluster` connects, and `node` lends a machine. For loaders, a `client` sends requests to the process's one `pool` of
`actors`, its `scheduler` decides which actor gets which, and `host` runs inside the actors. Only `internals` touches
Ray's private modules.
"""
