"""``shardgate check``: from options to a request, a plan, a report and its text."""
