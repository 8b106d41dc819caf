"""Turns a decoder into a text generator."""
