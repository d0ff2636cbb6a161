#!/bin/bash
# From the repository's root, with its environment active: sbatch examples/job.sbatch [--epochs N]
# Two minutes before the time limit it saves, and puts itself back in the queue. After a crash or a hang, it starts again.
#SBATCH --job-name=digits
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=00:30:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# With GPUs, add --gpus-per-node, and leave out -n: each GPU then gets a rank.
srun rankwise run -n 2 --restarts 3 examples/train_digits.py "$@"
