"""Shared helpers for the end-to-end tests. conftest.py offers them as fixtures."""
