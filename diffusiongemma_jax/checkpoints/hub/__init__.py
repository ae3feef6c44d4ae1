"""Hugging Face folders: their configs, tensors and quantisation."""
