# Cloze completion with a frozen biLM and a BiLSTM (DSE paper, Table 3).
# encoder.kind=none leaves only a linear head.
extends: finetune/completion_bilm_dse
encoder: {triple: word}
