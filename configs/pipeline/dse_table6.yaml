# The DSE paper's Table 6: ablations of the triple, on sentence completion and DDI.
paths: {questions: null, mined_bert: null, ddi: data/ddi/DDICorpus-2013.zip}
stages:
  Completion:
    run: finetune
    settings: {data: {train: $questions}, embedder: {model: $mined_bert}}
    variants:
      Word + relation + head: {recipe: finetune/completion_mined_dse}
      Word + head: {recipe: finetune/completion_mined_word_head}
      Word: {recipe: finetune/completion_mined_word}
    seeds: [0, 1, 2]
  DDI:
    run: finetune
    settings: {data: {train: $ddi}}
    variants:
      Word + relation + head: {recipe: finetune/ddi_biobert_dse}
      Word + head: {recipe: finetune/ddi_biobert_word_head}
      Word: {recipe: finetune/ddi_biobert_word}
    seeds: [0, 1, 2]
  report: {run: report}
