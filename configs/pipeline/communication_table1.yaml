# The communication paper's Table 1: event factuality, relation extraction and SRL.
# `factuality` and `srl` are directories with train, dev and test files.
paths: {glove: null, factuality: null, ddi: data/ddi/DDICorpus-2013.zip, srl: data/universal-propositions}
stages:
  EFP:
    run: finetune
    settings: {task: {kind: factuality}, data: {train: $factuality}, embedder: {path: $glove}}
    variants: &rows
      BiLSTM: {recipe: finetune/communication/bilstm}
      ATTBiLSTM: {recipe: finetune/communication/attention_bilstm}
      Transformer: {recipe: finetune/communication/transformer}
      S-LSTM: {recipe: finetune/communication/slstm}
      Tree-LSTM: {recipe: finetune/communication/tree_lstm}
      GCN: {recipe: finetune/communication/gcn}
      Ensemble: {recipe: finetune/communication/ensemble}
      MTL: {recipe: finetune/communication/multitask}
      Communication (Tree-LSTM): {recipe: finetune/communication/full_tree_lstm}
      Communication (GCN): {recipe: finetune/communication/full_gcn}
    seeds: [0, 1, 2]
  Rel:
    run: finetune
    settings: {task: {kind: relation, blind: drug}, data: {train: $ddi}, embedder: {path: $glove}}
    variants: *rows
    seeds: [0, 1, 2]
  SRL:
    run: finetune
    settings: {task: {kind: srl}, data: {train: $srl}, embedder: {path: $glove}}
    variants: *rows
    seeds: [0, 1, 2]
  report: {run: report}
