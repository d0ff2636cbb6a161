"""What every training script needs: model wrappers and seeds."""
