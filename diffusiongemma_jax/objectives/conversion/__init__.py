"""Teaching an autoregressive model to denoise, on a small budget."""
