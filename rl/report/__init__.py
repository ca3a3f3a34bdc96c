"""Pages for people to read: each is one HTML file that opens offline."""
