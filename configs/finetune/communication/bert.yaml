# The communication model on BERT, which encodes a pair as one sequence (Table 3).
extends: finetune/communication/full_tree_lstm
task: {joint: true}
embedder: {kind: transformer, model: google-bert/bert-base-uncased}
encoder: {dropout: 0.1}
train: {epochs: 4, lr: 2e-5, new_layer_lr: 3e-4, warmup: 0.1}
