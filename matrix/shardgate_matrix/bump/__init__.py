"""Whether a version may be released (`check`), which one may (`next`), and writing it (`apply`)."""
