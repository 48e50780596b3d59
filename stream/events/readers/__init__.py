"""Readers for files, standard input and data frames."""
