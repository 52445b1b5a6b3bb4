# The communication model with a GCN as its tree encoder (Tables 1 and 2).
extends: finetune/communication/full_tree_lstm
encoder: {tree: gcn, steps: 3}
