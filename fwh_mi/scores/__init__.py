"""Scores of subspaces: what probes read behind an edit, and what the model does under one."""
