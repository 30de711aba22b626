"""Reading, checking and sampling datasets."""
