"""Language models: export them from transformers, and run them without PyTorch."""
