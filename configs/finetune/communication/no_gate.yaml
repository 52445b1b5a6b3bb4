# The communication model without the context gate (Table 3).
extends: finetune/communication/full_tree_lstm
encoder: {gate: false}
