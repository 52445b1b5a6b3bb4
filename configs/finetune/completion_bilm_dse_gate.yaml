# Cloze completion with a frozen biLM + DSE(gate) (DSE paper, Table 3).
extends: finetune/completion_bilm_dse
encoder: {fusion: gate}
