"""What `reward=function`, `remote` and `judge` share: calling code or a server that may fail, and reading its reply."""
