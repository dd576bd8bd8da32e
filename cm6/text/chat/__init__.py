"""Conversations: read from records, written by a chat template, and marked where they are trained."""

from cm6.text.chat.turns import Chat

__all__ = ["Chat"]
