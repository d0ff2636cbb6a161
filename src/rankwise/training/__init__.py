"""What every training script needs: DDP, seeds and evaluation."""
