"""What every training script needs: model wrappers, seeds, evaluation and replica checks."""
