"""Which samples each rank gets: the training loader, and shards for evaluation."""
