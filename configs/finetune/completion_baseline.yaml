# Cloze completion with random word vectors and a BiLSTM (DSE paper, Table 3 baseline).
extends: finetune/completion_bert_dse
embedder: {kind: vectors, width: 300}
encoder: {triple: word}
train: {new_layer_lr: 1e-3}
