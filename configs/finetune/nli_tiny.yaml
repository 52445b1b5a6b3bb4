# Natural language inference with random word vectors and a small GCN, for trying things on a CPU.
extends: finetune/relation_tiny
task: {kind: nli}
encoder: {kind: gcn, hidden_size: 32, relation_size: 16}
