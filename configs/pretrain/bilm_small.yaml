# A biLM of ELMo's small size, for a corpus of millions of words.
model:
  kind: bilm
  vocab_size: 50000
  max_length: 34
  shape: {highways: 1, hidden_size: 1024, width: 128}
train:
  epochs: 1
  batch_size: 64
  lr: 3e-3
  warmup: 0.03
  eval_every_steps: 500
