"""Users' data: backends read records, and modes give them meaning."""
