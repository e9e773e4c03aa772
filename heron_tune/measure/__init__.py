"""Build candidates, check them, and find how long they take."""
