"""`repertory report`: a web page, figures and tables."""
