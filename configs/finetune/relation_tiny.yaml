# Relation classification with random word vectors and a small DSE, for trying things on a CPU.
extends: finetune/completion_tiny
data: {sample: false}
task: {kind: relation}
