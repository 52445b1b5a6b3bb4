# DDI 2013 with BERT and a linear head (DSE paper, Table 5).
extends: finetune/ddi_bert_dse
encoder: {kind: none}
