"""The recipe: its schema, its loader and the bundled ones."""
