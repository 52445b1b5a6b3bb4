# The communication paper's Table 2: natural language inference on QNLI, SICK and RTE.
# GLUE's test sets have no labels, so its dev sets are used for testing.
paths: {glove: null, qnli: null, sick: null, rte: null}
stages:
  QNLI:
    run: finetune
    settings: {data: {train: $qnli/train.tsv, test: $qnli/dev.tsv}, embedder: {path: $glove}}
    variants: &rows
      BiLSTM: {recipe: finetune/communication/bilstm}
      ATTBiLSTM: {recipe: finetune/communication/attention_bilstm}
      Transformer: {recipe: finetune/communication/transformer}
      S-LSTM: {recipe: finetune/communication/slstm}
      Tree-LSTM: {recipe: finetune/communication/tree_lstm}
      GCN: {recipe: finetune/communication/gcn}
      Ensemble: {recipe: finetune/communication/ensemble}
      ESIM: {recipe: finetune/communication/esim}
      Communication (Tree-LSTM): {recipe: finetune/communication/full_tree_lstm}
      Communication (GCN): {recipe: finetune/communication/full_gcn}
    seeds: [0, 1, 2]
  SICK:
    run: finetune
    settings: {data: {train: $sick}, embedder: {path: $glove}}
    variants: *rows
    seeds: [0, 1, 2]
  RTE:
    run: finetune
    settings: {data: {train: $rte/train.tsv, test: $rte/dev.tsv}, embedder: {path: $glove}}
    variants: *rows
    seeds: [0, 1, 2]
  report: {run: report}
