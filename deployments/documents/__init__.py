"""PDFs are read in a sandbox, since their parser is native code and a file can keep it busy for ever."""
