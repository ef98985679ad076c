"""Results for people: the terminal, and HTML pages that work offline."""
