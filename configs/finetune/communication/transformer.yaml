# The Transformer baseline, trained from scratch.
extends: finetune/communication/full_tree_lstm
encoder: {kind: transformer}
scratch_lr: 3e-4
train: {warmup: 0.1}
