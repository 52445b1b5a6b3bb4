# The communication model without local communication (Table 3).
# It computes the same function as no_steps.
extends: finetune/communication/full_tree_lstm
encoder: {local: false}
