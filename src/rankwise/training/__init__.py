"""What every training script needs: shards, model wrappers, seeds and checkpoints."""
