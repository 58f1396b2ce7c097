"""Spreadsheets and delimited files. Importing its readers loads polars, so do it late."""
