"""What a source names: telling files apart, opening datasets and shards, `Files` and `Mix`."""
