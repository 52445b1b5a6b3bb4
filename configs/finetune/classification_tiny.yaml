# Text classification with random word vectors and a small Tree-LSTM, for trying things on a CPU.
extends: finetune/relation_tiny
task: {kind: classification}
encoder: {kind: tree_lstm, hidden_size: 32, relation_size: 16}
