"""Writing datasets: sources become tasks, tasks become shards, and a commit publishes them."""
