# DDI 2013 ablation with the word only: a BiLSTM without syntax (DSE paper, Table 6).
extends: finetune/ddi_biobert_dse
encoder: {triple: word}
