# The DSE paper's BERT-finetune: continued pretraining on the output of `distsyn questions mine`.
extends: pretrain/bert_continued
model: {init: google-bert/bert-base-uncased}
