#!/bin/bash
# Takes the same arguments as `distsyn finetune`. Options given to sbatch replace those below:
#   sbatch --nodes=4 --ntasks-per-node=8 --gpus-per-node=8 --mem=0 slurm/finetune.sh RECIPE --out DIR
#SBATCH --job-name=distsyn-finetune
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=2
#SBATCH --mem=8G
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=%x-%j.out

distsyn=$(command -v distsyn || echo "$SLURM_SUBMIT_DIR/.venv/bin/distsyn")
exec srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" "$distsyn" finetune "$@"
