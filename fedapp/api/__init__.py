"""What Python programs call. `fedapp` itself has the public names."""
