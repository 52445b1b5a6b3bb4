# A small communication model on roberta-base, which can be trained on a CPU.
# Add encoder.kind=none for the transformer alone.
#   python launch/finetune.py finetune/communication/roberta data.train=SICK
extends: finetune/communication/bert
embedder: {model: FacebookAI/roberta-base}
encoder: {hidden_size: 64, steps: 2, warmup: 0.1}
data: {dev_share: 0.05}
train: {epochs: 3, batch_size: 16, lr: 2.5e-5, new_layer_lr: 5e-4}
