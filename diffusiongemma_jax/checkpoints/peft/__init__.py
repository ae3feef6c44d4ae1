"""LoRA adapters in the format of Hugging Face's PEFT, read and written. docs/adapters.md describes them."""
