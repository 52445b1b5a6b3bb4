#!/bin/bash
# Parses a corpus with one Ray cluster on all nodes. Takes the same arguments as `distsyn parse`.
# Options of sbatch override the headers:
#   sbatch --nodes=8 --cpus-per-task=64 --mem=0 slurm/parse.sh INPUT... --out DIR
# No header sets memory, because sbatch would then refuse --mem, --mem-per-cpu or --mem-per-gpu. Without one of
# those, the job gets the site's default memory for its cores.
#SBATCH --job-name=distsyn-parse
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=%x-%j.out

distsyn=$(command -v distsyn || echo "$SLURM_SUBMIT_DIR/.venv/bin/distsyn")
run_step() {
    srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" "$distsyn" parse "$@"
}

# Ray replaces a worker that is killed for exceeding the memory limit, but srun then reports the whole step as out of
# memory (253, or 1). A second step resumes, and exits with 0 at once if the output is complete.
run_step "$@"
exit_code=$?
if ((exit_code == 253 || exit_code == 1)); then
    run_step "$@"
    exit_code=$?
fi
exit "$exit_code"
