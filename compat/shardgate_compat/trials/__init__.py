"""One short training run of a subject: what is asked of it, and what it was seen to do."""
