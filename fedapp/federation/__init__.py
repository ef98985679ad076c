"""The messages, the client, the round loop and the run folder, whichever engine carries them."""
