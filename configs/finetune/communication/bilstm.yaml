# The BiLSTM baseline, without syntax.
extends: finetune/communication/full_tree_lstm
encoder: {kind: bilstm, hidden_size: 350, dropout: 0.5}
