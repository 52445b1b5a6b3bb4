# Both papers' comparisons with models small enough for a CPU.
#   python launch/pipeline.py pipeline/small paths.sick=SICK paths.glove=glove.6B.50d.txt
paths: {ddi: data/ddi/DDICorpus-2013.zip, sick: null, glove: null}
stages:
  DDI:
    run: finetune
    recipe: finetune/relation_tiny
    settings:
      data: {train: $ddi}
      task: {blind: drug, negatives_per_text: 10}
      embedder: {path: $glove}
      encoder: {hidden_size: 48, pooling: max, dropout: 0.3}
      train: {epochs: 10, patience: 2, batch_size: 128, lr: 8e-3, warmup: 0.02, precision: fp32}
    variants:
      Word:
        encoder: {triple: word}
      Word + head:
        encoder: {triple: word+head}
      Word + relation + head:
      Gate:
        encoder: {fusion: gate}
      Random trees: {trees: random}
    seeds: [0, 1, 2]
  SICK:
    run: finetune
    settings:
      data: {train: $sick}
      task: {hidden_size: 64}
      embedder: {path: $glove, lowercase: true}
      encoder: {hidden_size: 24, dropout: 0.1}
      train: {epochs: 12, patience: null, batch_size: 128, lr: 8e-3, warmup: 0.02, precision: fp32}  # Dev accuracy dips early.
    variants:
      BiLSTM: {recipe: finetune/communication/bilstm}
      Tree-LSTM: {recipe: finetune/communication/tree_lstm}
      GCN: {recipe: finetune/communication/gcn}
      Ensemble: {recipe: finetune/communication/ensemble}
      Communication (Tree-LSTM): {recipe: finetune/communication/full_tree_lstm, encoder: {steps: 2}}
      Communication (GCN): {recipe: finetune/communication/full_gcn, encoder: {steps: 2}}
      Communication (random trees): {recipe: finetune/communication/full_tree_lstm, encoder: {steps: 2}, trees: random}
    seeds: [0, 1, 2]
  report: {run: report}
