"""The C extension (checksums, copies and the Example codec), and plain Python that stands in for it."""
