"""Features through the interfaces that users call. A part yields each row's name, and a function that measures it."""
