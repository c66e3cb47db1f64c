"""What `build` reads: files, tables, JSON, text, shards, tar archives, and datasets written in Python.

`planning.plan_source` lists a source once and cuts it into pieces. `planning.open_source` reads any of them, in any
order, on any machine. Each kind of input has a module with a `plan` function and a reader.
"""
