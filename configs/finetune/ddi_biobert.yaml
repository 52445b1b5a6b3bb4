# DDI 2013 with BioBERT and a linear head (DSE paper, Table 5).
extends: finetune/ddi_biobert_dse
encoder: {kind: none}
