# DDI 2013 with BERT + DSE(gate) (DSE paper, Table 5).
extends: finetune/ddi_bert_dse
encoder: {fusion: gate}
