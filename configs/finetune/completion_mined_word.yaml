# Cloze completion ablation with the word only: a BiLSTM without syntax (DSE paper, Table 6).
extends: finetune/completion_mined_dse
encoder: {triple: word}
