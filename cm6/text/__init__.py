"""Text: windows of tokens, the GPT task and sampling."""
