# BERT-base from scratch, with a WordPiece vocabulary that is trained on the corpus.
# Sized for five epochs over about 6 billion tokens.
#   distsyn prepare pretrain/bert_base data.train=SHARDS
#   sbatch --nodes=4 --ntasks-per-node=8 --gpus-per-node=8 --mem=0 --time=24:00:00 \
#       slurm/pretrain.sh pretrain/bert_base data.train=SHARDS --out runs/bert
model:
  max_length: 512
train:
  epochs: 5
  batch_size: 1024
  cpu_micro_batch_size: 32
  lr: 4e-4
  warmup: 0.06
  eval_every_steps: 2000
