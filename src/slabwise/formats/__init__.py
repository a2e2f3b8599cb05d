"""Readers, writers, and what they share."""
