"""From a source to decoded records: open it, fetch the blocks of a lane, and serve its windows."""
