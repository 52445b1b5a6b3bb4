# Cloze completion with BERT-finetune + DSE(concat) (DSE paper, Tables 3 and 6).
# Set embedder.model to a run of pretrain/bert_mined.
extends: finetune/completion_bert_dse
embedder: {model: runs/bert_mined}
