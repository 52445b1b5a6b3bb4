# DDI 2013 with BERT + DSE(concat) (DSE paper, Table 5).
# The corpus includes its test set.
#   python launch/finetune.py finetune/ddi_bert_dse data.train=DDICorpus-2013.zip
task: {kind: relation, blind: drug, negative_share: 0.65}  # The fraction of negatives in Table 2.
parser: {kind: stanza}
embedder: {kind: transformer, model: google-bert/bert-base-cased, max_length: 350}
encoder: {kind: dse, fusion: concat, relation_size: 200, hidden_size: 512}
train:
  epochs: 6
  batch_size: 32
  lr: 3e-5
  new_layer_lr: 3e-4
  warmup: 0.1
