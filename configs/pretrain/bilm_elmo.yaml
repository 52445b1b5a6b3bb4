# A biLM of ELMo's full size, with a vocabulary of 800,000 words.
# Sized for the DSE paper's 26 GB: two epochs over about 5 billion words.
#   sbatch --nodes=2 --cpus-per-task=32 slurm/prepare.sh pretrain/bilm_elmo data.train=CORPUS
#   sbatch --nodes=4 --ntasks-per-node=8 --gpus-per-node=8 --mem=0 --time=24:00:00 \
#       slurm/pretrain.sh pretrain/bilm_elmo data.train=CORPUS --out runs/bilm
model:
  kind: bilm
train:
  epochs: 2
  batch_size: 2048
  cpu_micro_batch_size: 64
  lr: 1e-3
  warmup: 0.02
  stable: 0.7
  eval_every_steps: 2000
