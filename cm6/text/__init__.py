"""Text: documents and windows of tokens, their tasks, and finding, scoring and sampling text."""
