# The communication model with T = 0 rounds (Table 3).
extends: finetune/communication/full_tree_lstm
encoder: {steps: 0}
