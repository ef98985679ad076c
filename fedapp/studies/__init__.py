"""Many runs over a grid of settings, on Ray, with tables and figures."""
