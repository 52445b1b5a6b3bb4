# Cloze completion with BERT-finetune + DSE(gate) (DSE paper, Table 3).
extends: finetune/completion_mined_dse
encoder: {fusion: gate}
