"""The version matrix: from a declaration to cells, from cells to evidence, and from evidence to a grid."""
