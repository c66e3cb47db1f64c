"""The library side of the `inspect`, `verify`, `index` and `bench` commands."""
