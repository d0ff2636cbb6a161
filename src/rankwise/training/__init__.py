"""What every training script needs: DDP and evaluation."""
