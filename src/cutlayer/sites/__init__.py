"""Training across real sites. It needs the `sites` extra, so this file imports nothing."""
