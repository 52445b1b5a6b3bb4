#!/bin/bash
# Pretrains a model. Takes the same arguments as `distsyn pretrain`. Options of sbatch override the headers:
#   sbatch --nodes=4 --ntasks-per-node=8 --gpus-per-node=8 --mem=0 slurm/pretrain.sh RECIPE --out DIR
# Run one task per GPU. --gres=gpu:8 also works. For a GPU type, pass --gpus-per-node=a100:8.
# No header sets memory, because sbatch would then refuse --mem, --mem-per-cpu or --mem-per-gpu. Without one of
# those, the job gets the site's default memory for its cores.
#SBATCH --job-name=distsyn-pretrain
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=%x-%j.out

# srun reads these variables as options. Without them, GPUs are not bound to tasks, as with --gpu-bind=none, but
# CUDA_VISIBLE_DEVICES is still set. Each task sees all of the job's GPUs on its node, as NCCL's peer-to-peer needs.
unset SLURM_GPUS_PER_{NODE,TASK} SLURM_{GPU,TRES}_BIND SLURM_NTASKS_PER_GPU SLURM_TRES_PER_TASK
distsyn=$(command -v distsyn || echo "$SLURM_SUBMIT_DIR/.venv/bin/distsyn")
exec srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" "$distsyn" pretrain "$@"
