"""Images in a chat: from content parts to embeddings that stand among a prompt's tokens."""
