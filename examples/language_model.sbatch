#!/bin/bash
# From the repository's root, with its environment active: sbatch examples/language_model.sbatch [--steps N]
# When it is preempted, and two minutes before the time limit, it saves and puts itself back in the queue.
#SBATCH --job-name=language-model
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=00:30:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# One task is one rank. With GPUs, add --gpus-per-node, with the same number as --ntasks-per-node.
srun --kill-on-bad-exit python examples/language_model.py "$@"
