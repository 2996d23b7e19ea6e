"""The `gpcox` command: tables in, report out."""
