#!/bin/bash
# From the repository's root, with its environment active: sbatch examples/job.sbatch [--epochs N]
# Two minutes before the time limit it saves, and puts itself back in the queue.
#SBATCH --job-name=digits
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=00:30:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# One task is one rank. With GPUs, add --gpus-per-node, with the same number as --ntasks-per-node.
srun python examples/train_digits.py "$@"
