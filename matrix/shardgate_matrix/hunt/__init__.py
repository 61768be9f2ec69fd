"""``shardgate hunt``: draw cases (`space`), run each in one long-lived worker (`session`), shrink and group
what fails (`search`), then write and run a script for each group (`scripts`) and say so (`report`)."""
