"""One reader for each checkpoint format of another tool."""
