# Cloze completion with a frozen biLM + DSE(concat) (DSE paper, Table 3).
# Set embedder.model to a run of pretrain/bilm_elmo.
extends: finetune/completion_bert_dse
embedder: {kind: bilm, model: runs/bilm_elmo}
train: {new_layer_lr: 1e-3}
