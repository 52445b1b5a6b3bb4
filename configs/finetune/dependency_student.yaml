# The architecture of the built-in parser, trained on a treebank and distilled from a teacher.
#   distsyn parse CORPUS parser.model=runs/dependency_teacher sample=0.01 --out teacher_shards
#   python launch/finetune.py finetune/dependency_student data.train=[TRAIN.conllu,teacher_shards] data.test=TEST.conllu
# The metric teacher_agreement is the LAS against the teacher's trees on held-out text.
data: {dev_share: 0.01}
task: {kind: dependency, size: 128, dropout: 0}
embedder: {kind: hashed}
encoder: {kind: bilstm, layers: 3, hidden_size: 160, residual: true, dropout: 0.1}
scratch_lr: 4e-3
train:
  epochs: 7
  batch_size: 256
  warmup: 0.02
  weight_decay: 0.05
