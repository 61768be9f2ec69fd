"""The `launch` subject: an ordinary Trainer script that is started with a config, and checked as a command."""
