"""Pretraining data: tokenization, the dev split, fixed-length sequences and masking."""
