"""From a file to a `Table`, in three steps.

1. `files` picks the format's reader, which gives `Cells`: text under headers. `layout` finds those
   among titles and bands, and `totals` takes out the rows that are no cases.
2. `columns` decides what each column holds, with `numbers`, `dates` and `identifiers`.
3. `tables` keeps the rows and columns that are needed.
"""
