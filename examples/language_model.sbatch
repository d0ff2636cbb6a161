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

# With GPUs, add --gpus-per-node: each GPU gets a rank. After a crash or a hang, the job starts again.
srun rankwise run --restarts 3 examples/language_model.py "$@"
