"""Routing rows to branches and back. It knows no graph."""
