"""One reader per file format behind one contract, and the writers."""
