"""Embedders, encoders and the layers they share. Shapes: W words, P word pieces, S sentences, D width."""
