"""Finds a data source's files and reads them as rows. Nothing here knows of tokenizers or algorithms."""
