"""Text encoders, from texts to embeddings and relevance scores."""
