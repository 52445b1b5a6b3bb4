# DDI 2013 with BioBERT + DSE(concat) (DSE paper, Tables 5 and 6).
extends: finetune/ddi_bert_dse
embedder: {model: dmis-lab/biobert-base-cased-v1.2}
