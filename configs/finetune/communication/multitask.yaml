# The multi-task baseline: a BiLSTM and a Tree-LSTM share the embedder, and each has a head.
extends: finetune/communication/full_tree_lstm
encoder: {kind: multitask, dropout: 0.5}
