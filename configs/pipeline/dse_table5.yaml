# The DSE paper's Table 5: drug-drug interaction extraction with BERT and BioBERT.
paths: {ddi: data/ddi/DDICorpus-2013.zip}
stages:
  DDI:
    run: finetune
    settings: {data: {train: $ddi}}
    variants:
      BERT: {recipe: finetune/ddi_bert}
      BERT + DSE(concat): {recipe: finetune/ddi_bert_dse}
      BioBERT: {recipe: finetune/ddi_biobert}
      BioBERT + DSE(concat): {recipe: finetune/ddi_biobert_dse}
    seeds: [0, 1, 2]
  report: {run: report}
