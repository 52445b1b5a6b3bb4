# DDI 2013 with BioBERT + DSE(gate) (DSE paper, Table 5).
extends: finetune/ddi_biobert_dse
encoder: {fusion: gate}
