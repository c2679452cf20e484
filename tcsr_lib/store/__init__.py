"""Runs and datasets on disk."""
