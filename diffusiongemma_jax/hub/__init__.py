"""Hugging Face folders: configs, tensors and tokenizers."""
