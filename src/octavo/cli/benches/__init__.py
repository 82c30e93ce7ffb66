"""The subcommands of `octavo bench`."""
