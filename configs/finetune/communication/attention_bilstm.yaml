# The ATTBiLSTM baseline: a BiLSTM with attention pooling.
# In a word-level task, it is the same as the BiLSTM.
extends: finetune/communication/full_tree_lstm
encoder: {kind: bilstm, hidden_size: 350, dropout: 0.5, pooling: attention}
