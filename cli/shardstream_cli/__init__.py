"""The `shardstream` command: a module for each sub-command, which parses, calls the library and prints."""
