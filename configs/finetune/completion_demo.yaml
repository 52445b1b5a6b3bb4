# The last stage of `make demo`: a small DSE on the BERT from pretrain/bert_tiny.
# BERT is frozen, because it would overfit so few questions.
extends: finetune/completion_tiny
task: {margin: 0.1}
embedder: {kind: transformer, model: runs/bert_tiny, freeze: true}
encoder: {relation_size: 64, dropout: 0.3}
scratch_lr: 5e-3
train:
  epochs: 5
  batch_size: 32
