"""The error for every fault in a user's tables."""


class TableError(ValueError):
    pass
