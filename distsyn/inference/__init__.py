"""Loads trained models for prediction and evaluation."""
