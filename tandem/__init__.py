"""The `tandem` command: configuration, the loop that joins trainer and servers, the launcher and reports."""
