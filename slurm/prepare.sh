#!/bin/bash
# Takes the same arguments as `distsyn prepare`, and tokenises on every core of every node.
# Options given to sbatch replace those below:
#   sbatch --nodes=2 --cpus-per-task=32 slurm/prepare.sh RECIPE data.train=CORPUS
#SBATCH --job-name=distsyn-prepare
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=2
#SBATCH --mem-per-cpu=3G
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=%x-%j.out

distsyn=$(command -v distsyn || echo "$SLURM_SUBMIT_DIR/.venv/bin/distsyn")
exec srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" "$distsyn" prepare "$@"
