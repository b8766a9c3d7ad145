"""Designs made of text: the built-in grammar, and users' files of pairs."""
