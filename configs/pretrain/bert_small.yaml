# A small BERT from scratch: 4 layers, hidden size 256, and a vocabulary of BERT's size.
model:
  scratch: {layers: 4, width: 256, heads: 4}
train:
  epochs: 3
  batch_size: 32
  optimizer: muon
  lr: 2e-3
  warmup: 0.05
  stable: 0.6
  eval_every_steps: 500
