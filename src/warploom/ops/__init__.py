"""One package an operator: its contract in `__init__`, and a module for each backend."""
