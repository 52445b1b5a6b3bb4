# The communication model on a frozen biLM (Table 3).
# Set embedder.model to a run of pretrain/bilm_elmo.
extends: finetune/communication/full_tree_lstm
embedder: {kind: bilm, model: runs/bilm_elmo}
