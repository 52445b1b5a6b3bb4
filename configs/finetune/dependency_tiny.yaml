# A small dependency parser, for trying things on a CPU.
extends: finetune/dependency_student
data: {dev_share: 0.1}
task: {size: 64}
embedder: {width: 64, form_rows: 8000, affix_rows: 4000}
encoder: {layers: 2, hidden_size: 96, dropout: 0.2}
scratch_lr: 1e-2
train:
  batch_size: 128
