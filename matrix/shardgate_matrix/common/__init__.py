"""What every command shares: the terminal, files, git and bits of English."""
