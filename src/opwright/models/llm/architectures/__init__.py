"""The language models' architectures, a file for each family. Every module here is imported, so none is listed."""
