"""Users' tables, as they really are, read into the columns and types of the schema."""
