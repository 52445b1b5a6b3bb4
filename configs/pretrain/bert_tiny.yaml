# A tiny BERT that trains in about a minute on two cores.
# If data.train and data.dev are unset, it reads the built-in sample text.
data:
  sample: true
  dev_windows: 256
model:
  max_length: 24
  mask_unit: piece
  mask_rate: 0.2
  scratch: {layers: 2, width: 128, heads: 4, vocab_size: 2000, lowercase: true}
  dropout: 0
train:
  max_steps: 1000
  batch_size: 64
  lr: 3e-3
  eval_every_steps: 200
