"""What `localspec perplexity` measures: how well a model predicts a text, and how far it is from a base model."""
