"""The parts that every attack shares. They import only torch and the standard library."""
