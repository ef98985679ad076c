"""What a run leaves behind: its results, its folder and its checkpoint."""
