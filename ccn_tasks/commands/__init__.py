"""What each `ccn` command does. Each imports only what it needs, so that scoring starts quickly."""
