"""The object store and every format kept in it."""
