# Semantic role labelling with random word vectors and a small encoder, for trying things on a CPU.
extends: finetune/relation_tiny
task: {kind: srl}
encoder: {kind: ensemble, hidden_size: 32, relation_size: 16}
