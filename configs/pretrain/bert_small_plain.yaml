# bert_small with only the masked-LM loss, even if data.train is parsed shards.
extends: pretrain/bert_small
model: {tree_weight: 0}
