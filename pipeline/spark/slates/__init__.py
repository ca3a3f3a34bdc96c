"""What the stages do for a table of slates, and for no other."""
