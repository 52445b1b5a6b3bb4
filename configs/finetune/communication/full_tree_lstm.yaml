# The communication model with a Tree-LSTM (Tables 1 and 2), which the other recipes extend.
#   python launch/finetune.py finetune/communication/full_tree_lstm data.train=SICK embedder.path=glove.840B.300d.txt
# For another task, add task.kind=factuality, task.kind=srl, or task.kind=relation task.blind=drug.
task: {kind: nli}
embedder: {kind: vectors, path: glove.840B.300d.txt, lowercase: false}
encoder: {kind: communication, tree: tree_lstm, steps: 7, hidden_size: 350, dropout: 0.5}
scratch_lr: 1e-3
train:
  epochs: 30
  patience: 5
  batch_size: 32
  warmup: 0.02
