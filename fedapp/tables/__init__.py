"""From files to arrays: reading, summaries, the schema, encoding, splits and named datasets."""
