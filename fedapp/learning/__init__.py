"""The tasks, the network and its training. Nothing here knows of Flower or files."""
