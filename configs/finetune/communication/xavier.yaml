# The communication model with Xavier-initialized random word vectors (Table 3).
extends: finetune/communication/full_tree_lstm
embedder: {path: null, xavier: true}
