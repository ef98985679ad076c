"""The network, its training loop, and metrics that merge. Nothing here knows of Flower or files."""
