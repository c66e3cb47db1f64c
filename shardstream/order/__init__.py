"""Which consumer reads which records, and when. It is pure arithmetic, with no I/O and no threads.

`interface` says what an order must do. The released one is `epochs`, whose three steps are `runs`, `windows` and
`dealing`. `plan` puts them together, and `checkpoint` saves a position in it.
"""
