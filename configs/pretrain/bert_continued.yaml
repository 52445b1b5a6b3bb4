# Continued pretraining (domain adaptation) of a published BERT-family model on your corpus.
# model.init takes a Hub name, a model directory or a run.
#   distsyn prepare pretrain/bert_continued data.train=CORPUS
#   sbatch --nodes=1 --ntasks-per-node=8 --gpus-per-node=8 --mem=0 \
#       slurm/pretrain.sh pretrain/bert_continued data.train=CORPUS --out runs/adapted
model:
  init: google-bert/bert-base-cased
  mask_unit: piece
  mask_rate: 0.25
  dropout: 0  # A single epoch does not overfit. For several epochs, set 0.1.
train:
  epochs: 1
  batch_size: 256
  cpu_micro_batch_size: 32
  lr: 1e-4
  warmup: 0.06
  eval_every_steps: 1000
