# The Tree-LSTM baseline.
extends: finetune/communication/full_tree_lstm
encoder: {kind: tree_lstm, dropout: 0.5}
