"""`constraints`: learns the effects on each cost, and searches the prices at which the limits hold."""
