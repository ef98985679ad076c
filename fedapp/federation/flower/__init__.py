"""The edge to Flower's messages and processes."""
