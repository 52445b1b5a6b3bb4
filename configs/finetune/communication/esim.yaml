# The ESIM baseline, for natural language inference.
extends: finetune/communication/full_tree_lstm
task: {matching: esim}
encoder: {kind: bilstm, layers: 1, hidden_size: 350, dropout: 0.5}
