# Cloze completion with BERT + DSE(gate) (DSE paper, Table 3).
extends: finetune/completion_bert_dse
encoder: {fusion: gate}
