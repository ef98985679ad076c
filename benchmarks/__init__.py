"""Speed and accuracy beside other tools. These are measurements, not tests."""
