"""The `launch` subject: an ordinary Trainer script, started with a config and checked as a command."""
