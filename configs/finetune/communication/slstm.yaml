# The sentence-state LSTM baseline.
extends: finetune/communication/full_tree_lstm
encoder: {kind: slstm, dropout: 0.5}
