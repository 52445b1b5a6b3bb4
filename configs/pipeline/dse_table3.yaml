# The DSE paper's Table 3: sentence completion, from an existing biLM and BERT-finetune.
paths: {questions: null, bilm: null, mined_bert: null}
stages:
  Completion:
    run: finetune
    settings: {data: {train: $questions}}
    variants:
      Baseline: {recipe: finetune/completion_baseline}
      biLM: {recipe: finetune/completion_bilm, embedder: {model: $bilm}}
      biLM + DSE(concat): {recipe: finetune/completion_bilm_dse, embedder: {model: $bilm}}
      biLM + DSE(gate): {recipe: finetune/completion_bilm_dse_gate, embedder: {model: $bilm}}
      BERT: {recipe: finetune/completion_bert}
      BERT + DSE(gate): {recipe: finetune/completion_bert_dse_gate}
      BERT + DSE(concat): {recipe: finetune/completion_bert_dse}
      BERT-finetune + DSE(concat): {recipe: finetune/completion_mined_dse, embedder: {model: $mined_bert}}
    seeds: [0, 1, 2]
  report: {run: report}
