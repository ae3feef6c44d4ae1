"""Run directories, Hugging Face folders, and opening either as a source of weights."""
