"""Warploom behind the interfaces of other libraries."""
