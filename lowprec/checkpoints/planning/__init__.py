"""Deciding, from headers alone, what becomes of each weight."""
