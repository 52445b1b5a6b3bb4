# Cloze completion with BERT-finetune and a linear head (DSE paper, Table 3).
extends: finetune/completion_mined_dse
encoder: {kind: none}
