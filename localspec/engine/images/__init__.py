"""From the images of a request to the embeddings that stand for them in its prompt."""
