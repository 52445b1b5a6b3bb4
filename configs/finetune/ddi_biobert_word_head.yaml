# DDI 2013 ablation with the word and its head, but no relation (DSE paper, Table 6).
extends: finetune/ddi_biobert_dse
encoder: {triple: word+head}
