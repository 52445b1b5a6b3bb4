# The GCN baseline.
extends: finetune/communication/full_tree_lstm
encoder: {kind: gcn, dropout: 0.5}
