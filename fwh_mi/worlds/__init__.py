"""Factored processes with exact beliefs and exact next-token distributions."""
