# Cloze completion with BERT + DSE(concat) (DSE paper, Table 3).
#   python launch/finetune.py finetune/completion_bert_dse data.train=train.jsonl data.test=test.jsonl
task: {kind: completion}
parser: {kind: stanza}
embedder: {kind: transformer, model: google-bert/bert-base-uncased, max_length: 128}
encoder: {kind: dse, fusion: concat, relation_size: 200, hidden_size: 768}
train:
  epochs: 6
  batch_size: 16
  lr: 2e-5
  new_layer_lr: 2e-4
  warmup: 0.05
