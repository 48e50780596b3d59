"""Compiled parsers for JSON, CSV, TSV, Arrow strings, timestamps, decimals, URLs and glob patterns."""
