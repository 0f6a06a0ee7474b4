"""The review database: its tables, and the queries and changes that the pages need."""
