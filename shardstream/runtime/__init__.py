"""What every layer needs from the process: threads with owners, memory, argument checks and fork guards."""
