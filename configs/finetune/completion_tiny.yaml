# Cloze completion with random word vectors and a small DSE, for trying things on a CPU.
# Without data.train, it generates questions from the built-in sample text.
data: {sample: true}
task: {kind: completion}
embedder: {kind: vectors, width: 64}
encoder: {kind: dse, relation_size: 16, hidden_size: 64}
scratch_lr: 3e-3
train:
  epochs: 4
  batch_size: 16
