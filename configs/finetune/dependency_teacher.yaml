# An accurate dependency parser: RoBERTa with a biaffine head.
#   python launch/finetune.py finetune/dependency_teacher data.train=TRAIN.conllu data.dev=DEV.conllu
task: {kind: dependency, size: 384}
embedder: {kind: transformer, model: FacebookAI/roberta-base}
encoder: {kind: none}
train:
  epochs: 4
  batch_size: 32
  lr: 1e-4
  new_layer_lr: 1e-3
  warmup: 0.06
