# Cloze completion with BERT and a linear head (DSE paper, Table 3).
extends: finetune/completion_bert_dse
encoder: {kind: none}
