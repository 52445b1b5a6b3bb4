# A tiny biLM that trains in about a minute on two cores.
# If data.train and data.dev are unset, it reads the built-in sample text.
data:
  sample: true
  dev_windows: 256
model:
  kind: bilm
  vocab_size: 5000
  max_length: 34
  shape: {filters: [16, 16, 32, 64], highways: 1, hidden_size: 256, width: 64}
train:
  max_steps: 500
  batch_size: 32
  lr: 5e-3
  eval_every_steps: 100
