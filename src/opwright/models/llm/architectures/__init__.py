"""The networks of language models, a file for each family."""
