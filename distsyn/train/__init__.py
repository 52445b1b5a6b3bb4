"""The training loop and its parts, shared by pretraining and fine-tuning."""
