"""How the parts of this package say that a graph would not compute what the model does."""


class NotGraphable(Exception):
    """The model has to run eagerly. The message continues "It runs eagerly, because"."""
