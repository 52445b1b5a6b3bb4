# Cloze completion in which BERT + DSE learns a correction to a frozen language model's scores.
# This model is not in the paper.
extends: finetune/completion_bert_dse
task: {language_model: google-bert/bert-base-uncased, mark_option: true}
parser: {kind: builtin}
encoder: {hidden_size: 256}
train: {epochs: 2, lr: 3e-5, new_layer_lr: 1e-3}
