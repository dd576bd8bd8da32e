"""Finds a task's class, builds it, and loads trained weights into it."""
