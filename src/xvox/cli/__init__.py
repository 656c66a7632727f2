"""The ``xvox`` command."""
