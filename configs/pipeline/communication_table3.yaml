# The communication paper's Table 3: ablations on QNLI's dev set.
paths: {glove: null, qnli: null, bilm: null}
stages:
  QNLI:
    run: finetune
    settings: {data: {train: $qnli/train.tsv, test: $qnli/dev.tsv}}
    variants:
      Full model: {recipe: finetune/communication/full_tree_lstm, embedder: {path: $glove}}
      Xavier: {recipe: finetune/communication/xavier}
      ELMo: {recipe: finetune/communication/elmo, embedder: {model: $bilm}}
      BERT: {recipe: finetune/communication/bert}
      No local: {recipe: finetune/communication/no_local, embedder: {path: $glove}}
      No gate: {recipe: finetune/communication/no_gate, embedder: {path: $glove}}
      T = 0: {recipe: finetune/communication/no_steps, embedder: {path: $glove}}
    seeds: [0, 1, 2]
  report: {run: report}
