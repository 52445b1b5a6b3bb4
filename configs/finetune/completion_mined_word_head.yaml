# Cloze completion ablation with the word and its head, but no relation (DSE paper, Table 6).
extends: finetune/completion_mined_dse
encoder: {triple: word+head}
