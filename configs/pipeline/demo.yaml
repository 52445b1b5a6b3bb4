# From text to a table of two models with three seeds each, in a few minutes on two cores.
# It reads the built-in sample text, or yours with stages.shards.settings.inputs=[FILE].
stages:
  shards: {run: parse}
  questions:
    run: questions generate
    arguments: [$shards, --distractors, any]
  bert:
    run: pretrain
    recipe: pretrain/bert_tiny
    settings: {data: {train: $questions/text}}
  Completion:
    run: finetune
    recipe: finetune/completion_demo
    settings:
      data: {train: $questions/train.jsonl, dev: $questions/dev.jsonl, test: $questions/test.jsonl}
      embedder: {model: $bert}
    variants:
      BERT + BiLSTM: {encoder: {triple: word}}
      BERT + DSE:
    seeds: [0, 1, 2]
  report: {run: report}
