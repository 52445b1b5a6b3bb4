# The ensemble baseline: a BiLSTM and a Tree-LSTM with concatenated states.
extends: finetune/communication/full_tree_lstm
encoder: {kind: ensemble, dropout: 0.5}
